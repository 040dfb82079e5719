"""`fedrobust validate`."""

import re
import shutil

import numpy as np
import pytest
from helpers import browser_page, draw_frames, exposures, table
from PIL import Image
from scipy.stats import binomtest

from fedrobust import load_model
from fedrobust.cli import main
from fedrobust.detector.storage import model_version


@pytest.fixture
def samples(lesson_run, tmp_path):
    """Eight good parts, of which the first has two photos, and defects of two kinds."""
    folder = tmp_path / "samples"
    good = draw_frames(folder / "OK", 21, 8)
    (folder / "OK" / f"{good[0].stem}-again.png").write_bytes(
        list(zip(range(2), exposures(good[0].read_bytes()), strict=False))[1][1]
    )
    draw_frames(folder / "NG/<b>dot", 22, 4, dot=True)
    (folder / "NG/cut").mkdir()
    Image.open(good[1]).crop((0, 0, 96, 40)).save(folder / "NG/cut/0_0.png")
    shutil.copy(good[2], folder / "OK/9_9.png")
    shutil.copy(lesson_run / "plants/a/NG/n0.png", folder / "NG/cut/1_1.png")
    return folder


def validate(model, samples, out, *flags):
    main(["validate", str(samples), "--model", str(model), "--output_dir", str(out), *flags])


def test_the_page_has_the_counts_of_this_very_model_and_prints_on_one_sheet(line_model, samples, tmp_path):
    old = load_model(line_model)
    scores = np.array([each.score for each in old.predict_batch(sorted(samples.glob("NG/<b>dot/*")))])
    threshold = float(np.sort(scores)[1:3].mean())
    main(
        ["calibrate", f"--model={line_model}", f"--output_dir={line_model}", "--overwrite", f"--threshold={threshold}"]
    )
    validate(line_model, samples, tmp_path / "out", "--part_pattern", r"\d+_\d+")
    rows = {row["path"]: row for row in table(tmp_path / "out/validation.csv")}
    assert len(rows) == 14 and rows["NG/cut/0_0.png"]["decision"] == "error"
    low, high = binomtest(2, 4).proportion_ci()
    with browser_page() as page:
        page.goto((tmp_path / "out/validation.html").as_uri())
        text = " ".join(page.inner_text("body").split())
        assert (
            f"of the kind <b>dot 2 of 4 4 50.0% {low:.1%} to {high:.1%} {(scores <= old.threshold).sum()} of 4" in text
        )
        assert (
            f"Validation of model {model_version(line_model)}" in text
            and "1 parts have several photos, 2 in all" in text
        )
        assert "1 were left out, as the model has learned" in text and "1 were left out as copies" in text
        assert "Came on the line by calibration" in text and f"Its threshold was {old.threshold:.6g}" in text
        assert len(re.findall(rb"/Type\s*/Page\b", page.pdf(prefer_css_page_size=True))) == 1


def test_parts_that_the_model_has_learned_from_are_no_evidence(line_model, lesson_run, tmp_path):
    with pytest.raises(SystemExit, match="has learned from every defective part"):
        validate(line_model, lesson_run / "plants/a", tmp_path / "out")
    assert not (tmp_path / "out/validation.html").exists()
