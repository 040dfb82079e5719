"""A plant's model is the one that its present inputs give, in whatever order they came."""

import shutil
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from helpers import draw_frames, joined_sites, recorded, small_config, write_plants

from fedrobust import load_model
from fedrobust.cli import main
from fedrobust.core.hashing import file_digest
from fedrobust.data.images import Framing
from fedrobust.data.intake import Intake
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.coordinator import Coordinator
from fedrobust.line.marks import mark, read_marks
from fedrobust.line.operating_point import Aim
from fedrobust.line.record import Record
from fedrobust.plant.folder import ModelFolder
from fedrobust.plant.inputs import Inputs, Label
from fedrobust.plant.model import FromSource, FromStoredModel, plant_model
from fedrobust.plant.source import FiledSite, Source
from fedrobust.plant.versions import offer
from fedrobust.scoring.cached import Scoring

pytestmark = pytest.mark.usefixtures("weights", "remembered")
VERSIONS = 3


def shared_version(sites, defects_at_b):
    """What site `a` receives of a round in which site `b` has that many defects."""
    a, b, c = sites
    sites = [a, replace(b, defects=b.defects[:defects_at_b]), c]
    coordinator = Coordinator.of(a.config, a.store.shape, a.store.search)
    coordinator.admit(range(3))
    for number in range(1, len(coordinator.method.rounds) + 1):
        coordinator.combine(number, {n: sites[n].answer(asked) for n, asked in coordinator.ask(number).items()})
    coordinator.calibrate({n: sites[n].answer(asked) for n, asked in coordinator.ask_scores().items()})
    return Source.of(FiledSite.of(a, a.defects), a.receive(coordinator.release().published))


@dataclass(frozen=True)
class Known:
    """The test's own account of what a model is made from. `labels` says of each learned frame if it is defective."""

    version: int | None
    labels: dict = field(default_factory=dict)
    aim: Aim | None = None


class Plant:
    """A plant that is driven by its commands, beside an account of what its model should be made from."""

    def __init__(self, root, has_photos):
        self.root = root
        config = small_config(
            data__root=write_plants(root / "plants"), model__detector="lessons", aggregation__strategy="robust"
        )
        sites = joined_sites(config, root)
        self.store = sites[0].store
        self.sources = [shared_version(sites, count) for count in range(2, 2 + VERSIONS)]
        self.folder = ModelFolder(root / "model")
        first = offer(ModelFolder(root / "first"), self.sources[0], self.store, overrule=True).model
        self.stored = None if has_photos else replace(first, threshold=3 * first.threshold)
        if has_photos:
            shutil.copytree(root / "first", self.folder.path)
        else:
            self.stored.save(self.folder.path)

        self.dots = draw_frames(root / "camera", 20, 3, dot=True)
        self.new_looks = draw_frames(root / "camera", 30, 3, variant=2)
        draw_frames(root / "samples/OK", 10, 20)
        draw_frames(root / "samples/NG", 11, 4, dot=True)
        self.run("watch --model {model} --output_dir {root}/line --settle 0 --once {root}/camera")
        rows = {row["sha256"]: row for row in recorded(root / "line")}
        self.decisions = {frame: rows[file_digest(frame)] for frame in (*self.dots, *self.new_looks)}

        self.marks = {}
        self.undone_marks = set()
        self.undone_versions = set()
        self.is_pinned = False
        self.stack = [(self.folder.current(), Known(0 if has_photos else None), "first")]
        self.scores = {}
        self.changes = []

    def run(self, command):
        main(command.format(model=self.folder.path, root=self.root).split())

    @property
    def known(self):
        return self.stack[-1][1]

    def now_has(self, known, cause):
        self.changes.append(cause)
        if self.folder.current() == self.stack[-1][0]:
            cause = self.stack.pop()[2]
        self.stack.append((self.folder.current(), known, cause))

    def was_mistake(self, frame):
        return self.marks[frame] != (self.decisions[frame]["decision"] == "defective")

    # What can happen

    def mark(self, frame, defective):
        self.marks[frame] = defective
        with closing(Record(self.root / "line")) as record:
            mark(record, self.decisions[frame]["id"], right=not self.was_mistake(frame))

    def learn(self):
        with suppress(SystemExit):  # nothing is new, or the gate objects
            self.run("feedback learn --model {model} --output_dir {root}/line --samples {root}/samples")
            teaching = [frame for frame in self.marks if self.marks[frame] or self.was_mistake(frame)]
            self.undone_marks -= set(self.marks.items())
            self.now_has(replace(self.known, labels={frame: self.marks[frame] for frame in teaching}), "learn")

    def calibrate(self, aim):
        flags = f"--threshold {aim.threshold}" if aim.threshold else f"--false_alarm_rate {aim.false_alarm_rate}"
        self.run(f"calibrate {{root}}/samples/OK --model {{model}} --output_dir {{model}} --overwrite {flags}")
        self.now_has(replace(self.known, aim=aim), "calibrate")

    def round(self, version):
        with closing(Record(self.root / "line")) as record:
            outcome = offer(self.folder, self.sources[version], self.store, lambda: read_marks(record))
        if not outcome.installed:
            return
        if self.folder.current() != self.stack[-1][0]:
            assert not self.is_pinned
            assert version not in self.undone_versions
        labels = dict(self.known.labels)
        for frame, defective in self.marks.items():
            was_undone = (frame, defective) in self.undone_marks
            if defective and not was_undone:
                labels[frame] = True
            elif labels.get(frame) is (not defective) and (defective or not was_undone):
                del labels[frame]  # the mark takes the other label back, and teaches only after `learn`
        self.now_has(replace(self.known, version=version, labels=labels), "round")

    def roll_back(self):
        if len(self.stack) == 1:
            return
        self.run("feedback rollback --model {model}")
        _, undone, cause = self.stack.pop()
        self.changes.append("rollback")
        if cause == "learn":
            self.undone_marks |= undone.labels.items() - self.known.labels.items()
            self.undone_marks |= {
                (frame, not self.known.labels[frame]) for frame in self.known.labels.keys() - undone.labels
            }
        if cause == "round" and undone.version != self.known.version:
            self.undone_versions.add(undone.version)

    def pin(self):
        self.is_pinned = not self.is_pinned
        with self.folder.changing() as scratch:
            self.folder.set_pin(scratch, self.is_pinned)

    def restart(self):
        """Nothing is left but the folders, and not even the features."""
        shutil.rmtree(self.store.cache.folder)
        self.store = replace(self.store, cache=ArrayCache(self.store.cache.folder))
        self.folder = ModelFolder(self.folder.path)

    # What must hold

    def expected(self):
        """The model of the test's own account, made in one step."""
        labels = [
            Label(
                sha256=file_digest(frame),
                defective=defective,
                photo=Intake().read(frame, "")[0],
                was_mistake=defective != (self.decisions[frame]["decision"] == "defective"),
            )
            for frame, defective in self.known.labels.items()
        ]
        stored = self.folder.present_inputs()
        samples = {name: getattr(stored, name) for name in ("aim_samples", "reference", "lesson_samples")}
        inputs = Inputs(aim=self.known.aim, **samples).with_labels(labels)
        if self.known.version is None:
            return plant_model(FromStoredModel(self.stored, Scoring(self.store), Framing()), inputs).model
        return plant_model(FromSource(self.sources[self.known.version], self.store), inputs).model

    def check(self):
        line = load_model(self.folder.path)
        expected = self.expected()
        assert self.folder.current() == self.stack[-1][0]
        assert line.threshold == pytest.approx(expected.threshold, rel=1e-4)
        for name, array in expected.model.dump().items():
            np.testing.assert_allclose(line.model.dump()[name], array, rtol=1e-3, atol=1e-4, err_msg=name)
        if self.known.aim and self.known.aim.threshold:
            assert line.threshold == self.known.aim.threshold
        for frame in self.decisions:
            assert (file_digest(frame) in line.trained_on) == (self.known.labels.get(frame) is False)
            assert self.known.labels.get(frame) or file_digest(frame) not in line.taught_by
        assert self.folder.history().is_pinned == self.is_pinned
        self.scores[self.folder.current()] = line.predict(self.dots[0]).score

    def check_that_every_model_is_still_there(self):
        for model, score in self.scores.items():
            assert self.folder.load(model).predict(self.dots[0]).score == score


def play(plant, rng, steps):
    frames = list(plant.decisions)
    threshold = load_model(plant.folder.path).threshold

    def mark_rightly():
        frame = rng.choice(frames)
        plant.mark(frame, frame in plant.dots)

    def correct_a_mark():
        frame = rng.choice(list(plant.marks) or frames)
        plant.mark(frame, not plant.marks.get(frame, frame in plant.dots))

    def mark_and_learn():
        mark_rightly()
        plant.learn()

    events = [
        mark_rightly,
        correct_a_mark,
        mark_and_learn,
        plant.learn,
        lambda: plant.calibrate(Aim(0.05, round(threshold * rng.uniform(0.9, 1.1), 3))),
        lambda: plant.calibrate(Aim(0.1)),
        plant.roll_back,
        plant.restart,
    ]
    if not plant.stored:
        events += [plant.pin, *[lambda: plant.round(int(rng.integers(VERSIONS)))] * 3]
    for _ in range(steps):
        rng.choice(events)()
        plant.check()
    plant.check_that_every_model_is_still_there()


@pytest.mark.parametrize("has_photos", [True, False])
@pytest.mark.parametrize(("seed", "steps"), [(0, 12), *(pytest.param(n, 30, marks=pytest.mark.slow) for n in (1, 2))])
def test_any_sequence_of_events_leaves_the_model_of_the_present_inputs(tmp_path, has_photos, seed, steps):
    plant = Plant(tmp_path, has_photos)
    play(plant, np.random.default_rng(seed), steps)
    assert len(set(plant.changes)) > 1


def test_a_round_keeps_the_marks_and_the_operating_point_and_brings_back_no_rollback(tmp_path):
    plant = Plant(tmp_path, has_photos=True)
    chosen = round(load_model(plant.folder.path).threshold * 0.99, 3)
    plant.calibrate(Aim(0.05, chosen))
    plant.mark(plant.new_looks[0], defective=False)
    plant.learn()
    plant.mark(plant.dots[0], defective=True)
    plant.round(1)
    plant.check()
    assert plant.known == Known(1, {plant.new_looks[0]: False, plant.dots[0]: True}, Aim(0.05, chosen))
    assert file_digest(plant.dots[0]) in load_model(plant.folder.path).taught_by
    plant.roll_back()
    plant.round(1)
    assert plant.known.version == 0
    plant.round(2)
    plant.check()
    assert plant.known.version == 2
    plant.check_that_every_model_is_still_there()


def test_marked_false_alarms_enter_the_bank_and_never_raise_the_threshold(tmp_path):
    plant = Plant(tmp_path, has_photos=True)
    before = load_model(plant.folder.path)
    for frame in plant.new_looks:
        plant.mark(frame, defective=False)
    plant.learn()
    plant.round(0)
    after = load_model(plant.folder.path)
    defects = sorted(tmp_path.glob("plants/a/NG/*"))
    assert all(found.is_defective for found in [*before.predict_batch(plant.new_looks), *after.predict_batch(defects)])
    assert not any(found.is_defective for found in after.predict_batch(plant.new_looks))
    assert after.threshold < 1.05 * before.threshold


def taught(plant):
    return set(load_model(plant.folder.path).taught_by)


def test_a_defect_whose_mark_was_rolled_back_is_no_good_part_in_the_next_round(tmp_path, caplog):
    plant = Plant(tmp_path, has_photos=True)
    frame = plant.new_looks[0]
    for defective in (False, True):
        plant.mark(frame, defective)
        plant.learn()
    assert file_digest(frame) in taught(plant)
    plant.roll_back()
    assert not load_model(plant.folder.path).predict(frame).is_defective
    plant.round(1)
    plant.check()
    assert load_model(plant.folder.path).predict(frame).is_defective and file_digest(frame) not in taught(plant)
    assert plant.folder.history().rolled_back_labels == [f"{file_digest(frame)} defective"]


def test_a_threshold_that_costs_chose_does_not_rise_with_the_kind_that_is_taught(tmp_path):
    plant = Plant(tmp_path, has_photos=True)
    costs = "--defective {root}/samples/NG --cost_of_escape 200 --cost_of_false_alarm 3 --defect_rate 0.01"
    plant.run("calibrate {root}/samples/OK --model {model} --output_dir {model} --overwrite " + costs)
    chosen = load_model(plant.folder.path).threshold
    for frame in plant.dots:
        plant.mark(frame, defective=True)
    plant.round(1)
    assert set(map(file_digest, plant.dots)) <= taught(plant) and load_model(plant.folder.path).threshold == chosen
    plant.run("calibrate {root}/samples/OK --model {model} --output_dir {model} --overwrite " + costs)
    assert load_model(plant.folder.path).threshold > chosen


def test_choices_outlive_their_files_and_a_model_from_elsewhere(tmp_path):
    plant = Plant(tmp_path, has_photos=True)
    added = set(map(file_digest, draw_frames(tmp_path / "confirmed", 40, 3, variant=1)))
    renamed = plant.sources[0].filed.good[0].path
    renamed.rename(tmp_path / "away.png")
    flags = "--add {root}/confirmed --false_alarm_rate 0.1"
    plant.run("calibrate {root}/samples/OK --model {model} --output_dir {model} --overwrite " + flags)
    (tmp_path / "away.png").rename(renamed)
    for folder in ("confirmed", "samples"):
        shutil.rmtree(tmp_path / folder)
    earlier = [plant.stack[0][0]]

    other = ModelFolder(tmp_path / "other")
    offer(other, plant.sources[2], plant.store, overrule=True)
    for command in ("calibrate --threshold 2", "export"):
        plant.run(command + " --model {root}/other --output_dir {model} --overwrite")
        assert "replaced" in offer(plant.folder, plant.sources[1], plant.store, earlier_versions=earlier).gate.objection
        taken = offer(plant.folder, plant.sources[1], plant.store, earlier_versions=earlier, overrule=True).model
        assert added <= set(taken.trained_on) and plant.folder.present_inputs().aim == Aim(0.1)
