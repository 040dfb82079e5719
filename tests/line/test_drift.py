"""The measures of a picture, the reference that a model keeps of them, and the monitor."""

import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from helpers import FIXTURES, encoded, inspector
from PIL import Image
from scipy.ndimage import gaussian_filter

from fedrobust import load_model
from fedrobust.cli import main
from fedrobust.data.picture import ACROSS, BRIGHTNESS, CONTRAST, DOWN, MEASURES, NOISE, measure
from fedrobust.detector.reference import Reference
from fedrobust.line.drift import DriftMonitor
from fedrobust.line.inspector import Frame

START = datetime(2027, 1, 4, 14, 0, tzinfo=UTC)


def measured(values, ignore=None):
    return np.exp(measure(Image.fromarray(np.rint(values).astype(np.uint8)).convert("RGB"), ignore))


def test_each_measure_follows_its_own_cause():
    rng = np.random.default_rng(0)
    tiles = np.kron(rng.choice([60.0, 200], (8, 8)), np.ones((32, 32)))
    plain = measured(tiles)
    assert plain[[BRIGHTNESS, CONTRAST]] == pytest.approx([200, 0.7])
    assert measured(0.8 * tiles)[:NOISE] == pytest.approx(plain[:NOISE] * [0.8, 1, 1, 1], rel=1e-5)
    moved = measured(gaussian_filter(tiles, (0, 1)))
    assert moved[ACROSS] < 0.6 * plain[ACROSS] and moved[DOWN] == pytest.approx(plain[DOWN], rel=0.01)
    assert measured(128 + rng.normal(0, 4, tiles.shape))[NOISE] == pytest.approx(4, rel=0.03)


def test_nothing_under_the_ignore_mask_counts_and_any_frame_can_be_measured():
    rng, ignore = np.random.default_rng(0), np.arange(64)[None].repeat(64, 0) < 32
    one = rng.uniform(0, 255, (64, 64))
    assert np.array_equal(measured(one, ignore), measured(np.where(ignore, 0, one), ignore))
    assert all(np.isfinite(np.log(measured(np.zeros(shape)))).all() for shape in ((1, 1), (1, 900), (3, 2)))


class Stream:
    """Each measure and the score are log-normal, with a deviation of 0.1."""

    def __init__(self, seed=0):
        self.rng, self.frames = np.random.default_rng(seed), 0
        pictures, scores = self.rng.normal(0, 0.1, (100, len(MEASURES))), np.exp(self.rng.normal(0, 0.1, 30))
        self.monitor = DriftMonitor(Reference(pictures, np.ones((1, 2)), scores))

    def run(self, frames, shifts=None, score=0.0, rejected=0.0):
        """All that was said in that time."""
        said = set()
        for _ in range(frames):
            measures = self.rng.normal([(shifts or {}).get(at, 0) for at in range(len(MEASURES))], 0.1)
            time, self.frames = START + timedelta(minutes=self.frames), self.frames + 1
            self.monitor.see(time, measures, np.exp(self.rng.normal(score, 0.1)), self.rng.random() < rejected)
            said |= {drift.cause for drift in self.monitor.drift} | ({"defects"} if self.monitor.defect_run else set())
        return said


def test_clean_frames_raise_next_to_no_alarm():
    assert sum(len(Stream(seed).run(500, rejected=0.05)) for seed in range(10)) <= 1


def test_a_change_is_named_with_its_size_and_its_start_and_ends():
    stream = Stream()
    stream.run(100)
    assert stream.run(40, {BRIGHTNESS: np.log(0.8), NOISE: -0.3}) == {"brightness"}
    (drift,) = stream.monitor.drift
    starts = [f"since {(START + timedelta(minutes=m)).astimezone():%Y-%m-%d %H:%M}" for m in range(96, 104)]
    assert drift.ratio == pytest.approx(0.8, abs=0.04) and drift.text.endswith(tuple(starts))
    stream.run(30)
    assert not stream.run(100)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"shifts": {NOISE: 0.6, ACROSS: 0.6}}, {"noise"}),
        ({"shifts": {DOWN: -0.2}}, {"sharpness"}),
        ({"score": -0.3}, {"scores"}),
        ({"score": 0.3}, {"defects"}),
        ({"score": 1, "rejected": 1}, {"defects"}),
        ({"score": 1, "rejected": 1, "shifts": {BRIGHTNESS: -0.09}}, {"defects"}),  # defects that are a little dark
    ],
)
def test_drift_is_told_from_a_run_of_defects(change, said):
    stream = Stream()
    stream.run(60)
    assert stream.run(50, **change) == said


def test_a_run_of_rejects_is_reported_beside_a_changed_picture_which_may_be_its_cause():
    stream = Stream()
    stream.run(30, {BRIGHTNESS: -0.4}, rejected=1)
    assert [drift.cause for drift in stream.monitor.drift] == ["brightness"]
    assert stream.monitor.defect_run == "30 of the last 30 frames were rejected; look at the parts and the camera"


def test_a_private_runs_reference_stays_out_of_share(run, tmp_path):
    run(differential_privacy={"epsilon": 5}, aggregation__keep_own_bank=True)
    share = tmp_path / "out/plate/share"
    assert not [name for name in np.load(share / "global_memory_bank.npz") if "reference" in name]
    assert len(load_model(tmp_path / "out/plate/sites/0").reference.pictures) == 10
    for command in (
        f"calibrate --model {tmp_path}/out/plate/sites/0 --output_dir {share}/tuned --threshold 1",
        f"feedback learn --model {share} --output_dir o --samples s",
    ):
        with pytest.raises(SystemExit, match="only what the privacy guarantee covers"):
            main(command.split())


def test_calibrate_gives_a_model_of_the_first_release_a_reference(parts, tmp_path, caplog):
    old, good = (
        FIXTURES / "bundle",
        shutil.copytree(parts / "plate/test/good", tmp_path / "good"),
    )
    image = Image.open(next(good.iterdir()))
    frame = Frame.decoded("half", encoded(image.crop((0, 0, image.width // 2, image.height))))
    assert not inspector(old, tmp_path / "a").inspect(frame).fault and "has no reference" in caplog.text
    main(["calibrate", "--model", str(old), "--output_dir", str(tmp_path / "new"), "--keep_threshold", str(good)])
    new = load_model(tmp_path / "new")
    assert (
        new.threshold == load_model(old).threshold and inspector(tmp_path / "new", tmp_path / "b").inspect(frame).fault
    )
    in_onnx = sorted(found.score for found in new.predict_batch(good.iterdir()))
    assert list(new.reference.scores) == pytest.approx(in_onnx, rel=1e-5)
