"""Real coordinator and site processes on loopback, started with the commands of docs/federation.md."""

import json
import os
import shlex
import subprocess
import sys
import urllib.request
from contextlib import suppress

from helpers import SMALL, doc_commands, free_port, wait_for

from fedrobust.service import message_record

THREE = ("north", "south", "west")
QUICK = SMALL | {"model.precision": "float32", "model.blocks": []}
START, JOIN, ROUND, SERVE = (
    [line for line in block.splitlines() if not line.startswith("#")] for block in doc_commands("federation")[:4]
)


class Federation:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.ports = {str(port): str(free_port()) for port in range(8000, 8004)}

    def _command(self, line):
        for documented, free in self.ports.items():
            line = line.replace(documented, free)
        return [sys.executable, "-m", *shlex.split(line)]

    def start(self, name, line):
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(self._command(line), cwd=self.folder, stdout=log, stderr=log)
        return self.processes[name]

    def stop(self, name, kill=False):
        process = self.processes.pop(name)
        process.kill() if kill else process.terminate()
        process.wait(60)

    def close(self):
        for name in list(self.processes):
            self.stop(name, kill=True)

    def logs(self):
        return "\n".join(f"{path.name}: {path.read_text()[-2500:]}" for path in self.folder.glob("*.log"))

    def run(self, line, code=0):
        done = subprocess.run(self._command(line), cwd=self.folder, capture_output=True, text=True, timeout=600)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr + self.logs()
        return done.stdout + done.stderr

    def wait(self, condition):
        wait_for(lambda: condition() or self._none_has_ended(), self.logs)

    def _none_has_ended(self):
        assert all(process.poll() is None for process in self.processes.values()), self.logs()

    def start_coordinator(self, settings=()):
        (self.folder / "coordinator.log").write_text("")
        self.start("coordinator", " ".join([START[0], *(shlex.quote(f"{k}={v}") for k, v in dict(settings).items())]))
        self.wait(lambda: "is listening" in (self.folder / "coordinator.log").read_text())

    def join(self, *names, flags="", program="fedrobust"):
        """`program` names a module in the folder that changes fedrobust, and then runs it."""
        for name in names:
            self.start(name, JOIN[0].replace("north", name).replace("fedrobust", program) + flags)
        self.wait(lambda: set(names) <= set(self.read("coordinator/connected.json")["sites"]))

    def serve(self, name):
        self.start(f"{name}_line", line := next(line for line in SERVE if name in line))
        return f"http://127.0.0.1:{self.ports[line[-4:]]}"

    def ask(self, address, path, content=None, kind="image/png"):
        """Waits for the line to answer."""
        answers = []

        def answered():
            with suppress(urllib.error.URLError):
                request = urllib.request.Request(address + path, content, {"content-type": kind})
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                    answers.append(json.load(response))
            return answers

        self.wait(answered)
        return answers[0]

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def sent(self, name):
        return list(message_record.entries(self.folder / name / "sent.jsonl"))

    def received(self, name):
        return [e for e in message_record.entries(self.folder / "coordinator/received.jsonl") if e.party == name]

    def freeze(self, name, signal):
        os.kill(self.processes[name].pid, signal)
