"""`python -m fedrobust.simulate`, the same as `fedrobust simulate`."""

from fedrobust.cli import run_command

if __name__ == "__main__":
    run_command("simulate", prog="python -m fedrobust.simulate")
