"""Runs `feedback learn` and `feedback rollback` for a screen, in a process of their own, so that the line goes on."""

import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from fedrobust.core.errors import require, unknown
from fedrobust.core.progress import log
from fedrobust.line.record import timestamp


@dataclass(frozen=True)
class Job:
    """`succeeded` is None while it runs."""

    action: str
    product: str
    who: str
    started: str
    succeeded: bool | None = None
    output: str = ""


class Jobs:
    """One at a time.

    Args:
        models: Each product's model folder.
        samples: The gate's OK and NG folders, or with several products a folder of those for each.
        backbone_flags: What the line itself was told of the weights and the device.
    """

    def __init__(
        self, models: Mapping[str, Path], record: Path, samples: Path | None, backbone_flags: Sequence[str] = ()
    ) -> None:
        self._models = models
        self._record = record
        self._backbone_flags = backbone_flags
        self._lock = threading.Lock()
        self.samples = samples
        self.last: Job | None = None

    def learn(self, product: str, who: str) -> None:
        require(self.samples, "learning needs parts to try the new model on; start the line with --samples")
        assert self.samples
        flags = [f"--output_dir={self._record}", f"--samples={self.samples / product}", f"--product={product}"]
        self._start("learn", product, who, [*flags, *self._backbone_flags])

    def roll_back(self, product: str, who: str) -> None:
        self._start("rollback", product, who, [])

    def _start(self, action: str, product: str, who: str, flags: list[str]) -> None:
        require(product in self._models, unknown("product", product, self._models))
        command = [sys.executable, "-m", "fedrobust", "feedback", action, f"--model={self._models[product]}", *flags]
        with self._lock:
            require(not self.last or self.last.succeeded is not None, "the last change of a model is still running")
            self.last = Job(action, product, who, timestamp(datetime.now(UTC)))
        log.info("%r has started 'feedback %s' for %s", who, action, self._models[product])
        threading.Thread(target=self._run, args=(self.last, command), name=action, daemon=True).start()

    def _run(self, job: Job, command: list[str]) -> None:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        problems = [line for line in done.stderr.splitlines() if line.startswith(("warning:", "error:"))]
        if done.returncode and not problems:
            problems = done.stderr.splitlines()[-1:]
        self.last = replace(
            job, succeeded=not done.returncode, output="\n".join([done.stdout.strip(), *problems]).strip()
        )
