"""The demo's time, and the peak memory of all its processes together.

python experiments/benchmarks/demo.py
"""

import sys
import tempfile

from measuring import measure

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = measure(
            [sys.executable, "-m", "fedrobust.simulate", "--config", "demo", "--output_dir", folder, *sys.argv[1:]]
        )
    print("{seconds:.0f} s, peak {gigabytes:.2f} GB".format(**found))
