#!/usr/bin/env python
from fedrobust.cli import run_command

if __name__ == "__main__":
    run_command("trade_off_analysis")
