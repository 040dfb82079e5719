"""`fedrobust watch`: each file is in the record exactly once, whatever happens to the writer or to the watcher."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
from itertools import product

import numpy as np
import pytest
from helpers import encoded, inspector, recorded, started, wait_for
from PIL import Image

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main
from fedrobust.line.inspector import Frame
from fedrobust.line.line import Line
from fedrobust.line.watching import Watcher


@pytest.fixture
def camera(tmp_path):
    (tmp_path / "camera").mkdir()
    return tmp_path / "camera"


@pytest.fixture
def catch_up(line_model, camera, tmp_path):
    """Starts a new watcher, as after a restart, and returns its decisions."""
    line = Line({"": inspector(line_model, tmp_path / "line")})
    return lambda: [found.decision.decision for found in Watcher(camera, line, 0, 0).decisions(once=True)]


def test_the_command_scores_a_folder_once_and_not_its_own_images(line_model, lesson_run, camera, capsys):
    (camera / "monday").symlink_to(lesson_run / "plants/a/NG")
    (camera / "round").symlink_to(camera)
    shutil.copy(lesson_run / "plants/a/OK/00.png", camera / os.fsdecode(b"caf\xe9.PNG"))
    for name in ("notes.txt", ".hidden.png", "broken.png"):
        (camera / name).write_text("no image")
    flags = ["--model", str(line_model), "--output_dir", str(camera / "line"), "--settle=0", "--patience=0", "--once"]
    with pytest.raises(SystemExit, match="1 of the files gave an error"):
        main(["watch", *flags, str(camera)])
    main(["watch", *flags, str(camera)])
    rows, printed = (
        {row["source"].removeprefix(f"{camera}/"): row for row in recorded(camera / "line")},
        capsys.readouterr(),
    )
    assert sorted(rows) == ["broken.png", "caf\\udce9.PNG", *(f"monday/n{n}.png" for n in range(4))]
    assert len(printed.out.splitlines()) == 6 and "'.txt' are not scored" in printed.err
    assert rows["monday/n0.png"]["score"] == load_model(line_model).predict(camera / "monday/n0.png").score
    assert rows["broken.png"]["decision"] == "error"


def test_a_half_written_file_is_waited_for(line_model, lesson_run, camera, tmp_path, monkeypatch):
    content, pauses = (lesson_run / "plants/a/OK/00.png").read_bytes(), []

    def write_on(seconds):
        pauses.append(seconds)
        (camera / "a.png").write_bytes(content[: len(content) * len(pauses) // 3])

    (camera / "a.png").touch()
    monkeypatch.setattr("fedrobust.line.watching.time.sleep", write_on)
    (found,) = Watcher(camera, Line({"": inspector(line_model, tmp_path / "line")}), 0, 600).decisions(once=True)
    assert found.decision.decision == "good" and len(pauses) == 3


def test_frames_that_are_lost_before_they_settle_are_recorded_errors(line_model, camera, tmp_path, monkeypatch):
    (camera / "a.png").write_bytes(b"long")
    steps = iter(
        [
            lambda: (camera / "a.png").write_bytes(b"longer"),  # more of the same frame
            lambda: (camera / "a.png").write_bytes(b"another frame"),
            lambda: (camera / "a.png").rename(camera / "b.png"),
            (camera / "b.png").unlink,
        ]
    )
    monkeypatch.setattr("fedrobust.line.watching.time.sleep", lambda _: next(steps)())
    list(Watcher(camera, Line({"": inspector(line_model, tmp_path / "line")}), 600, 600).decisions(once=True))
    rows = recorded(tmp_path / "line")
    assert [row["decision"] for row in rows] == ["error", "error"]
    assert "a.png: was written over" in rows[0]["error"] and "b.png: went away" in rows[1]["error"]


def test_a_camera_whose_clock_stands_still_gets_a_decision_for_each_frame(catch_up, lesson_run, camera):
    for name, decision in (("OK/00.png", "good"), ("NG/n0.png", "defective")):
        Image.open(lesson_run / "plants/a" / name).save(camera / "latest.bmp")
        os.utime(camera / "latest.bmp", (1e9, 1e9))
        assert catch_up() == [decision]


@pytest.mark.filterwarnings("ignore")
def test_no_damage_to_a_header_raises_and_no_page_is_passed_over(lesson_run):
    image, exif = Image.open(lesson_run / "plants/a/OK/00.png").resize((8, 8)), Image.Exif()
    exif.update({0x0112: 6, 0x011A: 72.0})
    for kind in ("TIFF", "JPEG", "PNG", "BMP"):
        content = encoded(image, kind, exif=exif)
        for at, value in product(range(160), (0, 2, 11, 255)):
            frame = Frame.decoded("f", content[:at] + bytes([value]) + content[at + 1 :])
            assert bool(frame.error) != bool(frame.picture)
    assert "has 2 pages" in Frame.decoded("f", encoded(image, "TIFF", save_all=True, append_images=[image])).error


def test_a_file_is_a_new_frame_only_if_its_picture_can_have_changed(catch_up, lesson_run, camera, tmp_path):
    good, defect = ((lesson_run / "plants/a" / name).read_bytes() for name in ("OK/00.png", "NG/n0.png"))
    steps = [
        (good[:-4], ["good"]),  # all of its pixels, but not yet its last checksum
        (good, []),
        (good, []),
        (defect[:999], ["error"]),
        (defect[:999], []),
        (defect, ["defective"]),
    ]
    for at, (content, expected) in enumerate(steps):
        (camera / "latest.png").write_bytes(content)
        os.utime(camera / "latest.png", (at, at))
        assert catch_up() == expected
    assert recorded(tmp_path / "line")[0]["sha256"] == hashlib.sha256(good).hexdigest()


def test_a_file_that_could_not_be_recorded_is_scored_later(line_model, lesson_run, camera, tmp_path):
    shutil.copytree(lesson_run / "plants/a/NG", camera, dirs_exist_ok=True)
    line = Line({"": inspector(line_model, tmp_path / "line")})
    (tmp_path / "line/kept").touch()  # where its folder should be
    decisions = Watcher(camera, line, 0, 0).decisions(once=True)
    assert next(decisions).decision.decision == "error" and not recorded(tmp_path / "line")
    with pytest.raises(FedRobustError, match="could not be recorded"):
        next(decisions)
    (tmp_path / "line/kept").unlink()
    assert len(list(Watcher(camera, line, 0, 0).decisions(once=True))) == len(recorded(tmp_path / "line")) == 4


@pytest.mark.slow
def test_on_a_full_disk_every_pass_that_was_printed_is_in_the_record(line_model, lesson_run, camera, tmp_path):
    if subprocess.run(f"unshare -rm mount -t tmpfs none {camera}", shell=True).returncode:
        pytest.skip("needs unshare, and the right to mount a small disk")
    for n in range(60):
        frame = Image.open(lesson_run / "plants/a/OK/00.png")
        frame.putpixel((0, 0), (n, 40, 46))
        frame.save(camera / f"{n}.png")
    (tmp_path / "small").mkdir()
    watch = f"{sys.executable} -m fedrobust watch --model model --output_dir small --settle 0 --once camera"
    size = 300_000 + (line_model / "global_memory_bank.npz").stat().st_size  # the record keeps the model
    script = f"mount -t tmpfs -o size={size} none small; {watch}; code=$?; cp -r small line; exit $code"
    result = subprocess.run(["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    *passed, last = (line.split() for line in result.stdout.splitlines())
    assert result.returncode == 1 and "full" in result.stderr and last[:2] == ["-", "error"]
    assert passed and [words[3] for words in passed] == [row["source"] for row in recorded(tmp_path / "line")]


@pytest.mark.slow
def test_killed_at_random_while_500_files_arrive_it_records_each_once(line_model, lesson_run, camera, tmp_path):
    rng, pixels = np.random.default_rng(0), np.array(Image.open(lesson_run / "plants/a/OK/00.png"))
    kinds, out, written = ("PNG", "JPEG", "BMP", "TIFF"), tmp_path / "line", {}

    def arrive():
        for n in range(500):
            frame = Image.fromarray(pixels ^ rng.integers(0, 2, pixels.shape, np.uint8))
            content, path = encoded(frame, kinds[n % 4]), camera / f"{n}.{kinds[n % 4].lower()}"
            written[str(path)] = hashlib.sha256(content).hexdigest()
            with path.open("wb", buffering=0) as file:
                for part in (content[:200], content[200:-3], content[-3:]):
                    file.write(part)
                    time.sleep(0.5 if n % 25 == 0 else 0.015)

    def count():
        return len(recorded(out)) if (out / "kept").exists() or log.read_text() else 0

    writer, log = threading.Thread(target=arrive), tmp_path / "log"
    flags = ["watch", "--model", line_model, "--output_dir", out, "--settle", 0.2, camera]
    writer.start()
    with log.open("w") as printed:
        for delay in np.random.default_rng(1).uniform(0, 1, 6):
            with started(*flags, stdout=printed) as process:
                before = count()
                wait_for(lambda before=before: count() > before or before == 500, lambda: "nothing was recorded")
                time.sleep(delay)
                process.kill()
    writer.join()
    main([*map(str, flags), "--once"])
    assert sorted((row["source"], row["sha256"]) for row in recorded(out)) == sorted(written.items())
    assert "error" not in {row["decision"] for row in recorded(out)}
