from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, precision_recall_curve

from fedrobust.data.truth import GroundTruth
from fedrobust.evaluation import evaluate_maps, sorting
from fedrobust.evaluation.heatmap import heat_map
from fedrobust.evaluation.metrics import auroc, precision_figures
from fedrobust.evaluation.spro import MAX_FPRS, PixelScores
from fedrobust.results.figures import error_rates


def brute_force_curve(images):
    """The definition, one threshold at a time. `images` holds (map, channels, saturation areas)."""
    free = np.concatenate(
        [scores[~np.any(channels, 0)] if len(channels) else scores.ravel() for scores, channels, _ in images]
    )
    points = [(0.0, 0.0)]
    for score in np.unique([scores for scores, _, _ in images])[::-1]:
        overlaps = [
            min((m[c] >= score).sum() / s, 1) for m, cs, areas in images for c, s in zip(cs, areas, strict=True)
        ]
        points.append(((free >= score).mean(), np.mean(overlaps)))
    return points


def area(points, limit):
    total = 0.0
    for (x0, y0), (x1, y1) in zip(points, points[1:], strict=False):  # noqa: RUF007
        if x0 < limit and x1 > x0:
            end = min(x1, limit)
            total += (end - x0) * (2 * y0 + (y1 - y0) * (end - x0) / (x1 - x0)) / 2
    return total / limit


@given(st.integers(0, 10**6), st.sampled_from([2, 5, 1000]), st.sampled_from([2**28, 3000, 600]))
def test_auc_spro_matches_brute_force_with_ties_overlaps_and_spilling(seed, levels, memory):
    rng = np.random.default_rng(seed)
    folders, images = ["good", "a", "b", *rng.choice(["good", "a", "b"], 3).tolist()], []
    for folder in folders:
        channels = rng.random((0 if folder == "good" else rng.integers(1, 4), 7, 9)) < rng.choice([0.1, 0.5, 1])
        channels[:, 0, 0] = True
        scores = (rng.integers(0, levels, (7, 9)) + channels.any(0)).astype(rng.choice(["u2", "f4", "f8", "i4"]))
        images.append((scores, channels, [int(rng.integers(1, c.sum() + 1)) for c in channels]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorting, "BYTES_IN_MEMORY", memory)
        maps, masks, areas = zip(*images, strict=True)
        found = evaluate_maps(maps, masks, folders, areas)["localization"]
    sets = {None: found["auc_spro"]} | found["per_defect_type"]
    for name, values in sets.items():
        curve = brute_force_curve(
            [i for i, f in zip(images, folders, strict=True) if name is None or f in (name, "good")]
        )
        assert [values[str(limit)] for limit in MAX_FPRS] == pytest.approx(
            [area(curve, x) for x in MAX_FPRS], abs=1e-12
        )
    x, y = np.array(brute_force_curve(images)).T
    for fpr, height in zip(found["curve"]["fpr"], found["curve"]["spro"], strict=True):
        assert np.interp(fpr - 1e-9, x, y, left=0) - 1e-6 <= height <= np.interp(fpr + 1e-9, x, y) + 1e-6


@given(st.integers(0, 10**6), st.sampled_from([2**28, 500]))
def test_pixel_auroc_counts_pairs(seed, memory):
    rng = np.random.default_rng(seed)
    maps, masks = rng.integers(0, 6, (4, 8, 8)), rng.random((4, 8, 8)) < 0.3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorting, "BYTES_IN_MEMORY", memory)
        pixels = PixelScores(pixel_auroc=True)
        for scores, mask in zip(maps, masks, strict=True):
            pixels.add(scores, "a", GroundTruth.of_regions(mask))
        expected = (np.sign(maps[masks][:, None] - maps[~masks]).mean() + 1) / 2
        assert pixels.finish().pixel_auroc == pytest.approx(expected, abs=1e-12)


def test_tied_image_scores_count_half():
    assert auroc([1, 1], [1, 1]) == 0.5
    assert auroc([1, 3], [2, 3]) == (1 + 0 + 1 + 0.5) / 4
    assert auroc([], [1]) is None


def test_plain_masks_split_into_8_connected_regions():
    mask = np.zeros((6, 6), np.uint8)
    mask[0, 0] = mask[1, 1] = mask[4, 4] = 255
    scores = np.zeros((6, 6))
    scores[4, 4] = scores[0, 0] = 2  # all of one region and half of the other
    scores[mask == 0] = 1
    assert evaluate_maps([scores], [mask])["localization"]["auc_spro"]["0.3"] == pytest.approx(0.75)


def test_undefined_figures_are_none():
    only_good = evaluate_maps([np.eye(2)], [None])
    assert set(only_good["localization"]["auc_spro"].values()) == {None}
    no_background = evaluate_maps([np.eye(2)], [np.ones((2, 2), bool)])
    assert no_background["localization"]["auc_spro"]["0.3"] is None
    assert no_background["classification"]["auc_roc"] == {}


def test_a_heat_map_is_resize_then_blur_and_keeps_the_scale():
    import torch
    from scipy.ndimage import gaussian_filter

    grid = np.random.default_rng(0).random((6, 9), np.float32)
    enlarged = torch.nn.functional.interpolate(torch.tensor(grid)[None, None], (48, 72), mode="bilinear")[0, 0]
    np.testing.assert_allclose(heat_map(grid, (72, 48), (72, 48)), gaussian_filter(enlarged.numpy(), 4), atol=1e-5)
    np.testing.assert_allclose(
        heat_map(np.full((6, 9), 7, np.float32), (72, 48), (301, 13)), np.full((13, 301), 7), 1e-5
    )


def test_a_score_at_the_threshold_passes_as_it_does_on_the_line():
    tests = [SimpleNamespace(defective=kind != "good", folder=kind) for kind in ("good", "good", "rust", "crack")]
    rates = error_rates(np.array([1.0, 2, 2, 3]), tests, 2.0, 0.05)
    assert (rates["false_alarm_rate"], rates["escape_rate"]) == (0, 0.5)
    assert rates["escape_rate_by_kind"] == {"rust": 1, "crack": 0}


@given(*[st.lists(st.integers(0, 6), min_size=1, max_size=15)] * 2)
def test_f1_max_and_average_precision_are_scikit_learns(good, defective):
    labels, scores = [0] * len(good) + [1] * len(defective), good + defective
    precision, recall, _ = precision_recall_curve(labels, scores)
    expected = np.max(2 * precision * recall / (precision + recall + 1e-30)), average_precision_score(labels, scores)
    assert tuple(precision_figures(good, defective).values()) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("levels", "stream"), [(10**9, False), (10**9, True), (3, False), (20, True)])
def test_aupimo_is_its_definition_with_ties_and_mixed_sizes(levels, stream):
    rng = np.random.default_rng(levels)
    good = [np.rint(levels * rng.standard_normal(shape)) for shape in ((300, 200), (100, 150), (400, 400))]
    defects = [np.rint(levels * rng.normal(3.9, 0.5, (n, 5))) for n in (4, 9)]
    values = np.unique(np.concatenate([*(np.sort(m, None)[-200:] for m in good), *map(np.ravel, defects)]))[::-1]
    fpr, tpr = ([0, *(np.mean([(m >= v).mean() for m in maps]) for v in values)] for maps in (good, defects))
    expected = np.interp(np.geomspace(1e-5, 1e-4, 2_000_000), fpr, tpr).mean()
    maps, masks = good + defects, [None] * 3 + [np.ones(m.shape) for m in defects]
    found = evaluate_maps(iter(maps) if stream else maps, masks)["localization"]["aupimo"]
    assert 0.1 < expected < 0.9 and found == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 10**6), st.integers(2, 6))
def test_two_kinds_with_the_same_photos_score_alike_however_many_copies_each_has(seed, copies):
    rng = np.random.default_rng(seed)
    mask = np.zeros((7, 9), bool)
    mask[1:4, 2:5] = True
    good, defective = rng.random((7, 9)), rng.random((7, 9)) + 0.5 * mask + 0.3
    pixels = PixelScores()
    pixels.add(good, "good", None)
    for kind in ("rare", *["common"] * copies):
        pixels.add(defective, kind, GroundTruth.of_regions(mask))
    found = pixels.finish()
    images = [(good, np.zeros((0, 7, 9), bool), []), *[(defective, mask[None], [9])] * (1 + copies)]
    expected = {str(limit): area(brute_force_curve(images), limit) for limit in MAX_FPRS}
    assert found.by_kind["rare"].areas() == pytest.approx(expected)
    assert found.by_kind["common"].areas() == pytest.approx(expected)
