import sys
from pathlib import Path

from fedrobust.dashboard.pages import show

if __name__ == "__main__":
    show(Path(sys.argv[1]) if sys.argv[1] else None, [Path(folder) for folder in sys.argv[2:]])
