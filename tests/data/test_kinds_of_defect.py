"""The kind of a plant's defective photo."""

import json
import re
from pathlib import Path

import pytest

from fedrobust.data.kinds import kinds_of
from fedrobust.data.listing import Entry


def entry(subfolder="", label="NG", mask=None, defective=True):
    return Entry(Path("1.png"), "north", "default", label, defective, mask=mask, subfolders=Path(subfolder).parts)


def label_file(folder, *classes):
    shapes = [{"label": name, "points": [[0, 0], [2, 2]], "shape_type": "rectangle"} for name in classes]
    path = folder / "1.json"
    path.write_text(json.dumps({"shapes": shapes, "imageWidth": 4, "imageHeight": 4}))
    return path


@pytest.mark.parametrize(
    ("subfolder", "kind"),
    [
        ("Rust", "rust"),
        ("Riß  tief", "riss tief"),
        ("", "defective"),
        ("2027-01-04", "defective"),
        ("12 Mar 2026", "defective"),
        ("Batch 2", "defective"),
        ("kos12", "defective"),
        ("2027-01-04/Dent (large)/left", "dent (large)"),
        ("Type 2", "type 2"),
        ("feedback", "defective"),
        ("Good", "defective"),
    ],
)
def test_a_folder_in_ng_names_the_kind_unless_it_is_something_else(subfolder, kind):
    entries = [entry(subfolder), entry(subfolder, "OK", defective=False)]
    assert kinds_of(entries, re.compile(r"kos\d+")) == [kind, "good"]


@pytest.mark.parametrize(
    ("classes", "kind"),
    [(["dent", "Pit", "Pit"], "pit"), (["../../<b>"], "<b>"), (["good"], "defective"), ([], "defective")],
)
def test_boxes_name_the_kind_by_their_commonest_class(tmp_path, classes, kind):
    assert kinds_of([entry(mask=label_file(tmp_path, *classes))], None) == [kind]


def test_a_folder_overrules_the_boxes_and_several_labels_are_kinds(tmp_path):
    entries = [entry("rust", mask=label_file(tmp_path, "pit")), entry(label="Crack")]
    assert kinds_of(entries, None) == ["rust", "crack"]
