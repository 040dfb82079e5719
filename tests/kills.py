"""Kills a writing command at chosen moments, in forks of one process: python kills.py NAME MOMENTS, in an empty folder.

A moment is a change to the output folder. The last ones are always among those chosen.
"""

import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import numpy as np
import timm  # noqa: F401 (so that no fork has to import it)
import yaml
from helpers import SMALL

import fedrobust
import fedrobust.simulation.run
from fedrobust.cli import main
from fedrobust.core.folder import settle

OUT, MODEL = Path("out").absolute(), "run/synthetic_plate"
IMAGES = f"{MODEL}/generated_parts/test/good"
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


def model(folder=""):
    def read():
        found = fedrobust.load_model(OUT / folder)
        return found.threshold, found.model.key

    return read


def files(*names):
    def read():
        settle(OUT)
        return [(OUT / name).read_bytes() for name in names]

    return read


def run_folder():
    from fedrobust.report.run_folder import read_run

    (run,) = read_run(OUT)
    assert run.summary["federated"]["threshold"] == model("synthetic_plate")()[0]
    return [row.decided.score for row in run.rows]


def study():
    from fedrobust.study.results import read_results

    settle(OUT)
    return len(read_results(OUT).finished) or None


# The command, what it is given for the old result and for the new one, and how the result is read.
COMMANDS = {
    "simulate": ("simulate --config c.yaml --set output.save_maps=true", "seed=1", "seed=2", run_folder),
    "export": ("export --model", "other", MODEL, model()),
    "calibrate": (f"calibrate --model {MODEL} --threshold", "1", "2", model()),
    "exclude": (f"exclude --model {MODEL} --sites", "0", "1", model()),
    "predict": (f"predict {IMAGES} --overlays --model", "other", MODEL, files("predictions.csv", "boxes.csv")),
    "deploy": ("deploy --config c.yaml --set", "seed=1", "seed=2", files("config.yaml", "pyproject.toml")),
    "train": (
        "train --data d.npz --architecture mlp --width 4 --epochs 3 --seed",
        "1",
        "2",
        files("weights.safetensors"),
    ),
    "corrupt": ("audit corrupt --data d.npz --shift fog jpeg --seed", "1", "2", files("fog.npy", "labels.npy")),
    "audit": (f"audit detector --model {MODEL} --parts shifts --shift fog --severity", "1", "2", files("shifts.csv")),
    "study": ("study --config s.yaml --set", "seed=1", "seed=1", study),
    "timeline": ("timeline --config c.yaml --set timeline=[{}]", "seed=1", "seed=2", model("sites/0")),
    "save": ("save", "other", MODEL, model()),
    "rollback": ("feedback rollback", "", "", model()),
}


def perform(words):
    if words[0] == "save":
        fedrobust.load_model(words[1]).save(OUT)
    elif words[0] == "feedback":
        main([*words[:2], "--model", str(OUT)])
    else:
        main([*words, "--output_dir", str(OUT)])


def forked(words, killed_at=-1):
    """The exit code, and how many changes it made."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return code, int(Path("count").read_text()) if code == 0 else 0
    count = 0

    def hook(event, arguments):
        nonlocal count
        if (event in CHANGES or (event == "open" and "w" in str(arguments[1]))) and "out" in str(arguments[0]):
            if count == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            count += 1

    sys.addaudithook(hook)
    try:
        perform(words)
        Path("count").write_text(str(count))
    except SystemExit as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(3 if "already holds finished work" in str(error) else 1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def start_from(folder):
    shutil.rmtree(OUT, ignore_errors=True)
    if folder:
        shutil.copytree(folder, OUT)


def result(read):
    try:
        return read()
    except (fedrobust.FedRobustError, FileNotFoundError):
        return None


def check(name, moments):
    config = SMALL | {"data.synthetic": {"train_images": 10, "test_images": 1}, "federated.num_clients": 2}
    fedrobust.run_simulation(config | {"training.ray_workers": 0}, output_dir="run")
    Path("c.yaml").write_text(Path(MODEL, "config.yaml").read_text())
    Path("s.yaml").write_text(yaml.safe_dump(yaml.safe_load(Path("c.yaml").read_text()) | {"study": {"seeds": [1]}}))
    np.savez("d.npz", images=np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8), labels=[0, 1] * 4)
    main(["calibrate", "--model", MODEL, "--threshold", "0.001", "--output_dir", "other"])
    command, before, after, read = COMMANDS[name]
    words = [*command.split(), after]
    if name == "rollback":  # two steps that could be taken back, of which one must be
        fedrobust.load_model(MODEL).save(OUT)
        for threshold in ("4", "5"):
            main(["calibrate", "--model", str(OUT), "--threshold", threshold, "--output_dir", str(OUT), "--overwrite"])
    else:
        perform([*command.split(), before])
    old = read()
    OUT.rename("old")
    starts = [("old", [*words, "--overwrite"]), *[(None, words)] * (name != "rollback")]
    for folder, words in starts:
        start_from(folder)
        code, count = forked(words)
        new, share = read(), moments // len(starts)
        assert code == 0 and (new != old or name == "study")
        rng, last = np.random.default_rng(0), range(max(0, count - 12), count)
        chosen = {*rng.permutation(last)[: share // 2].tolist()}
        chosen |= set([n for n in rng.permutation(count).tolist() if n not in chosen][: share - len(chosen)])
        for moment in sorted(chosen):
            start_from(folder)
            assert forked(words, moment)[0] == -signal.SIGKILL, moment
            if moment % 2:  # a reader finishes the moves, so half the reruns must do without one
                assert result(read) in (old if folder and name != "study" else None, new), moment
            ended = not any(
                (OUT / left).exists() for left in (".fedrobust-partial", ".fedrobust-incoming", ".fedrobust-unfinished")
            )
            assert forked(words)[0] in (0, 3 * ended) and read() == new, moment
            assert not [
                *OUT.rglob(".fedrobust-incoming"),
                *OUT.rglob(".fedrobust-partial"),
                *OUT.rglob(".fedrobust-unfinished"),
            ], moment
        print(f"{name}: killed at {len(chosen)} of {count} moments")


if __name__ == "__main__":
    check(sys.argv[1], int(sys.argv[2]))
