"""What a real site makes of its line's marks. No process is started."""

import re
import shutil
from dataclasses import replace

import pytest
from helpers import SMALL, draw_frames, recorded, write_plants

from fedrobust.cli import main
from fedrobust.config.files import overridden
from fedrobust.core.hashing import file_digest
from fedrobust.data.intake import Intake
from fedrobust.line.marks import Mark
from fedrobust.plant.inputs import Inputs, Label
from fedrobust.plant.labels import MarkReader
from fedrobust.service.coordinator_folder import CoordinatorFolder, Setup
from fedrobust.service.invitation import Invitation
from fedrobust.service.site_folder import Membership, SiteFolder
from fedrobust.service.site_rounds import SiteRounds

pytestmark = pytest.mark.usefixtures("weights", "remembered")


def site_rounds(root, terms=()):
    settings = overridden({}, SMALL | {"model.detector": "lessons", **dict(terms)})
    coordinator = CoordinatorFolder(root / "coordinator")
    coordinator.set_up(Setup(address="127.0.0.1:8000", settings=settings))
    own = {"data.root": str(write_plants(root / "plants", "a") / "a")}
    membership = Membership(invitation=Invitation.read(coordinator.invite("a")), own=own, record=root / "line")
    return SiteRounds(SiteFolder(root / "site"), membership, "a")


def answering(rounds):
    return rounds.marked_site(rounds.plan(0, 1))


def mark_as_defective(model, root, folder):
    main(["watch", "--model", str(model), "--output_dir", f"{root}/line", "--settle", "0", "--once", str(folder)])
    for row in recorded(root / "line"):
        verdict = "right" if row["decision"] == "defective" else "wrong"
        main(["feedback", "mark", "--output_dir", f"{root}/line", str(row["id"]), verdict])


def test_a_mark_overrules_its_folder_and_outlives_the_record(line_model, tmp_path):
    rounds = site_rounds(tmp_path)
    misfiled = answering(rounds).photos[0]
    (seen,) = draw_frames(tmp_path / "camera", 20, 1, dot=True)
    shutil.copy(misfiled.path, tmp_path / "camera")
    marked = {misfiled.sha256, file_digest(seen)}
    mark_as_defective(line_model, tmp_path, tmp_path / "camera")
    for _ in range(2):
        site = answering(rounds)
        assert len(site.defects) == 6 and marked <= {photo.sha256 for photo in site.defects}
        assert misfiled.sha256 not in {photo.sha256 for photo in (*site.photos, *site.held_out)}
        for folder in ("line", "camera"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)


@pytest.mark.parametrize(("terms", "defects"), [({}, 5), ({"differential_privacy.epsilon": 5}, 4)])
def test_a_private_release_does_not_depend_on_what_a_gate_has_let_in(tmp_path, terms, defects):
    rounds = site_rounds(tmp_path, terms)
    site = answering(rounds)
    photo, _ = Intake().read(draw_frames(tmp_path / "camera", 20, 1, dot=True)[0], "")
    inputs = Inputs(labels=[Label(sha256=photo.sha256, defective=True, photo=photo)])
    with rounds.folder.model.changing() as scratch:
        rounds.folder.model.install(scratch, site.personalize(None), inputs, "learn")
    assert len(answering(rounds).defects) == defects


def test_a_marks_group_is_found_in_its_name_or_in_its_folders(tmp_path):
    (path,) = draw_frames(tmp_path, 20, 1)
    mark = Mark(1, file_digest(path), defective=True, was_mistake=True, path=path, source="")
    reader = MarkReader(Intake(), re.compile(r"lot(\d+)"))
    for source, group in (("/lot1/lot2/lot3.png", "3"), ("/lot1/lot2/a.png", "2"), ("/lot1/camera/a.png", "")):
        (label,) = reader.new_labels([replace(mark, source=source)], [], ())
        assert label.photo.group == group
