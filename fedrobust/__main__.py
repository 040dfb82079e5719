from fedrobust.cli import main

main()
