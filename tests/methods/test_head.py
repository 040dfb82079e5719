"""The trained head: its scores, what never sees which photo, what it names, and what it leaves to the bank."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import HEAD, browser_page, distances, draw_frames, joined_sites, python, small_config, table, write_plants
from PIL import Image
from scipy.special import erf
from sklearn.metrics import roc_auc_score

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main
from fedrobust.config.files import load_config
from fedrobust.data.images import CameraProfile, Photo
from fedrobust.data.synthetic import draw_part
from fedrobust.data.truth import coarse_mask, marked_patches
from fedrobust.detector.detector import load_stored
from fedrobust.methods.head.drawing import with_defect
from fedrobust.methods.head.examples import Example, Examples
from fedrobust.methods.head.network import FOLDS, fold_of, layout, untrained
from fedrobust.methods.head.shared import SharedHead
from fedrobust.methods.head.training import trained_change
from fedrobust.models.threshold import NO_THRESHOLD
from fedrobust.planning.combinations import substitutions
from fedrobust.updates.messages import Published, Request


@pytest.fixture
def sites(head_run, remembered, tmp_path):
    return joined_sites(small_config(**HEAD, data__root=head_run / "plants"), tmp_path)


@pytest.fixture
def shared_head(head_run):
    return load_stored(head_run / "out/default").model


def summary_of(run):
    return json.loads((run / "out/summary.json").read_text())["categories"]["default"]


def stains(folder, count, gamma):
    folder.mkdir()
    rng = np.random.default_rng(11)
    for number in range(count):
        CameraProfile(gamma).apply(draw_part(rng, 0, "stain")[0].resize((96, 96)), 0).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


def logits_by_hand(weights, whitened, standard):
    """One head's, as docs/head.md describes it, with the exact GELU."""
    first, biases, second, distance_weight, intercept = np.split(weights, np.cumsum(layout(whitened.shape[1]))[:-1])
    hidden = whitened @ first.reshape(whitened.shape[1], -1) + biases
    return hidden * (1 + erf(hidden / math.sqrt(2))) / 2 @ second + distance_weight * standard + intercept


def test_the_heads_score_is_that_of_the_shared_weights_in_the_sites_whitening(head_run, shared_head, tmp_path):
    detector = load_model(head_run / "out/default/sites/c")
    model = replace(detector.model, votes=detector.model.votes * [1, 0])
    bank = model.bank
    for path in stains(tmp_path / "stains", 3, 1.3):
        (grid,) = detector.patches([Image.open(path)])
        patches = grid[..., :384].reshape(-1, 384).astype(float)
        near = distances((patches - patches.mean(0)) @ bank.matrix, bank.rows @ bank.matrix).min(1)
        standard = (np.log(near) - model.scale.location) / model.scale.spread
        whitened = (patches - bank.origin) @ bank.axes
        by_fold = [np.sort(logits_by_hand(head, whitened, standard))[-3:].mean() for head in shared_head.heads]
        levels = model.levels(
            [part.scorer(detector.search)(model.features_for(part, grid))[None] for part in model.parts]
        )
        others = model.blend @ [levels.bank[0, 0], levels.lessons[0, 0], 1]
        assert levels.further["head"][0] == pytest.approx(
            model.votes[0] * model.fold_shares @ by_fold + others, abs=0.02
        )


def test_torch_scores_as_numpy_does_with_and_without_an_ignore_mask(head_run):
    detector = load_model(head_run / "out/default/sites/a")
    watched = np.ones_like(detector.model.bank.watched)
    watched[:3] = False
    paths = [*head_run.glob("plants/[bc]/NG/*/*"), *sorted(head_run.glob("plants/b/OK/*"))[:3]]
    patches = np.array(detector.patches([Image.open(path) for path in paths]))
    for model in (detector.model, detector.model.watching(watched), detector.model.by_fold(2)):
        expected = [model.scorer(detector.search)(each) for each in patches]
        np.testing.assert_allclose(model.module()(torch.tensor(patches)).numpy(), expected, rtol=5e-3)
    assert not model.watching(watched).scorer(detector.search)(patches[0])[:3].any()


def toy_examples(rng, shift):
    """Photos of 30 patches. Each defective one has six that are shifted along the first feature."""

    def photo(number, is_defective):
        patches = rng.standard_normal((30, 8)).astype(np.float32)
        patches[:6, 0] += shift * is_defective
        standard = np.linalg.norm(patches, axis=1) - 2.7
        return Example(patches.copy, standard, np.ones(30, bool), number % FOLDS)

    good = [photo(number, False) for number in range(20)]
    defective = [photo(number, True) for number in range(10)]
    return Examples(good, [], defective, [], np.zeros(8, np.float32), np.eye(8, dtype=np.float32))


def trained(examples, rounds=12, device="cpu"):
    heads = untrained(8, 0)
    for number in range(rounds):
        heads = heads + 2 * trained_change(heads, examples, np.random.default_rng(number), device)
    return heads


def test_training_finds_the_defects_patches_with_no_mask():
    rng = np.random.default_rng(0)
    new = rng.standard_normal((200, 8))
    shifted = new + 4 * np.eye(8)[0]
    as_far_the_other_way = new - 4 * np.eye(8)[0]
    for head in trained(toy_examples(rng, 4)):
        assert (
            roc_auc_score([0] * 200 + [1] * 200, logits_by_hand(head, np.vstack([as_far_the_other_way, shifted]), 0))
            > 0.9
        )


def test_a_mask_says_which_patches_are_the_defect():
    """Each defective photo also has a stronger feature of its lot, which is all that a head finds with no mask."""
    rng = np.random.default_rng(0)
    examples = toy_examples(rng, 3)
    with_a_lot = []
    for example in examples.defective:
        patches = example.patches()
        patches[10:20, 1] += 8
        with_a_lot.append(example._replace(patches=patches.copy, distances=np.linalg.norm(patches, axis=1) - 2.7))
    masked = [example._replace(counts=np.arange(30) < 6) for example in with_a_lot]
    defect, lot = 3 * np.eye(8)[:1], 8 * np.eye(8)[1:2]
    for defective, finds_the_defect in ((with_a_lot, False), (masked, True)):
        (head, *_) = trained(examples._replace(defective=defective))
        assert (logits_by_hand(head, defect, 0) > logits_by_hand(head, lot, 0)) == finds_the_defect


@pytest.mark.parametrize("label", ["good", "defective"])
def test_a_head_learns_nothing_of_its_own_fold(label):
    examples = toy_examples(np.random.default_rng(0), 4)
    others = getattr(toy_examples(np.random.default_rng(1), -9), label)
    swapped = [other if other.fold == 3 else own for own, other in zip(getattr(examples, label), others, strict=True)]
    difference = np.abs(trained(examples, 3) - trained(examples._replace(**{label: swapped}), 3)).max(1)
    assert difference[3] < 1e-6 < 1e-3 < np.delete(difference, 3).min()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_gpu_trains_the_same_heads():
    examples = toy_examples(np.random.default_rng(0), 4)
    np.testing.assert_allclose(trained(examples, 2, "cuda"), trained(examples, 2), atol=1e-3)


def test_a_fold_follows_the_group_or_the_picture_and_never_the_file(tmp_path):
    photos = [Photo(tmp_path / f"{n}.png", f"{n}", (9, 9), pixels=f"picture{n}") for n in range(500)]
    assert np.bincount(list(map(fold_of, photos))).min() > 70
    assert all(fold_of(replace(photo, sha256="saved anew")) == fold_of(photo) for photo in photos)
    assert len({fold_of(replace(photo, group="lot 7")) for photo in photos}) == 1


def test_a_threshold_comes_from_heads_that_never_saw_the_photo(sites, shared_head):
    """Heads are spoiled one at a time, and only the logits of that fold's photos may move."""
    site = sites[0]

    def logits(shared):
        return site.method._learner(shared, site.images).logits

    before = logits(shared_head)
    measured = site.method._measured(site.images).measured_photos
    assert set(measured) == {*site.photos, *site.held_out}
    for fold in range(FOLDS):
        heads = shared_head.heads.copy()
        heads[fold, -1] += 100
        after = logits(replace(shared_head, heads=heads))
        for photos, moved in ((measured, after.good - before.good), (site.defects, after.defects - before.defects)):
            np.testing.assert_allclose(moved[:, 0], [100 * (fold_of(photo) == fold) for photo in photos], atol=1e-3)


def test_a_photo_that_trained_at_any_site_is_tested_by_the_heads_of_its_fold(sites, shared_head):
    site = sites[0]
    teachers = [each.images for each in sites]
    test = [
        *site.defects,
        sites[1].defects[0],
        sites[1].held_out[0],
        replace(site.photos[0], sha256="new", pixels="new", repeat_of=""),
    ]
    left_out = site.method.cross_validate(shared_head, site.images, teachers, test).left_out
    assert sorted(at for each in left_out for at in each.positions) == [0, 1, 2, 3, 4, 5]
    for model, (at,) in left_out:
        assert model.fold_shares.tolist() == np.eye(FOLDS)[fold_of(test[at])].tolist()


def test_a_picture_that_every_head_has_seen_is_tested_by_none(sites, shared_head):
    site = sites[0]
    photo = site.defects[0]
    copy = next(each for n in range(99) if fold_of(each := replace(photo, group=f"lot{n}")) != fold_of(photo))
    teachers = [site.images, replace(sites[1].images, defective=[copy])]
    ((model, _),) = site.method.cross_validate(shared_head, site.images, teachers, [photo]).left_out
    assert model.parts == [model.bank]


def test_the_model_knows_that_held_out_photos_cannot_test_it(head_run, sites):
    model = load_model(head_run / "out/default/sites/a")
    assert all(model.has_learned(photo) and photo.sha256 not in model.trained_on for photo in sites[0].held_out)


@pytest.mark.parametrize("scale", [-1, 0, 1000])
def test_no_heads_can_hide_what_the_bank_clearly_catches(sites, shared_head, head_run, scale):
    site = sites[0]
    noise = np.random.default_rng(0).standard_normal(shared_head.heads.shape).astype(np.float32)
    hostile = replace(shared_head, heads=scale * (noise if scale > 0 else shared_head.heads))
    honest, attacked = (site.personalize(Published(each, NO_THRESHOLD)) for each in (shared_head, hostile))
    photos = [Photo.checked(path) for path in head_run.glob("plants/[bc]/NG/*/*")]
    scoring = site.images.scoring
    is_clear = scoring.image_scores(honest.model.lower_bound(0), photos) > honest.model.most_threshold
    assert is_clear.sum() > 4
    assert (scoring.image_scores(attacked.model, photos)[is_clear] > attacked.threshold).all()


def test_a_rejection_says_which_score_and_which_kind(head_run, tmp_path):
    seen_elsewhere = stains(tmp_path / "stains", 6, 1.3)
    good = draw_frames(tmp_path / "good", 3, 20)
    Image.new("RGB", (96, 96), "black").save(tmp_path / "black.png")
    model = str(head_run / "out/default/sites/c")
    inputs = [str(tmp_path / name) for name in ("stains", "black.png")]
    main(["predict", "--model", model, "--output_dir", f"{tmp_path}/out", *inputs])
    reasons = {row["path"]: (row["rejected_by"], row["kind"]) for row in table(tmp_path / "out/reasons.csv")}
    assert {reasons[str(path)] for path in seen_elsewhere} <= {("head", "stain"), ("lesson", "stain")}
    assert reasons[str(tmp_path / "black.png")][1] == "a new kind"

    category = load_model(head_run / "out/default")
    assert {found.kind for found in category.predict_batch(draw_frames(tmp_path / "dots", 5, 4, dot=True))} == {"dot"}
    passed = [found for found in category.predict_batch(good) if not found.is_defective]
    assert len(passed) >= 16 and all(found.rejected_by is found.kind is None for found in passed)


def test_a_run_gives_each_kind_and_who_learned_it_from_others(head_run):
    summary = summary_of(head_run)
    clients = summary["clients"].values()
    assert [site["kinds_from_others"] for site in clients] == [["dot"], ["dot"], ["stain"]]
    assert [list(site["federated"]["escape_rate_by_kind"]) for site in clients] == [["stain"], ["stain"], ["dot"]]
    rows = table(head_run / "out/default/test_scores.csv")
    for kind, rate in summary["federated"]["escape_rate_by_kind"].items():
        assert rate == np.mean([row["is_defective"] == "False" for row in rows if row["folder"] == kind])
    assert {"no_head", "no_lessons", "local", "centralized"} <= summary.keys()


@pytest.mark.slow
def test_the_page_shows_what_each_site_learned(head_run):
    main(["report", str(head_run / "out"), "--output_dir", str(head_run.parent / "head_page")])
    with browser_page() as page:
        page.goto((head_run.parent / "head_page/report.html").as_uri())
        assert "stain" in page.locator(".site", has_text="Site c").locator(".learned").inner_text()
        assert "escapes alone" in page.locator("table", has_text="kind of defect").inner_text()


def test_a_site_sends_only_weights_and_no_name(sites, shared_head):
    site = replace(sites[0], config=sites[0].config.with_kinds(["dot", "stain"]))
    sizes = {name: site.answer(Request(name, 2, shared_head)) for name in ("lessons", "weights", "kinds")}
    assert {name: update.values.shape for name, update in sizes.items()} == {
        "lessons": (384,),
        "weights": (5 * (384 * 32 + 66),),
        "kinds": (2 * 385,),
    }
    assert all(update.images is None for update in sizes.values())
    for statistic in ("rows", "scores"):
        with pytest.raises(FedRobustError):
            site.answer(Request(statistic, 1, shared_head))
    with pytest.raises(FedRobustError, match="does not fit"):
        site.answer(Request("weights", 2, SharedHead(heads=np.zeros((500, 9), np.float32))))


def test_a_site_names_its_own_kinds_that_the_terms_do_not(sites):
    assert sites[2].personalize(None).model.kinds.names == ["dot"]


def test_only_a_site_short_of_real_defects_trains_on_drawn_ones(sites):
    site = sites[0]
    assert len({fold_of(photo) for photo in site.defects}) > 1
    for defects, is_drawn in ((site.defects, False), (site.defects[:1], True), ([], True)):
        short = replace(site, defects=defects)
        drawn = short.method._training(short.images)._photos.examples([]).drawn
        assert bool(drawn) == is_drawn
    assert np.mean([example.distances.max() for example in drawn]) > 2


@pytest.mark.parametrize("size", [(96, 96), (40, 300)])
@pytest.mark.parametrize("number", range(6))
def test_a_drawn_defect_is_local_and_lies_on_the_part(size, number):
    part = np.zeros((*size[::-1], 3), np.uint8)
    part[: size[1] // 2] = np.random.default_rng(0).integers(60, 200, part[: size[1] // 2].shape)
    changed = [(np.asarray(with_defect(Image.fromarray(part), number, seed)) != part).any(2) for seed in range(20)]
    assert max(each.mean() for each in changed) < 0.2
    assert sum(each[: size[1] // 2].any() for each in changed) >= 18


def test_a_mask_marks_every_patch_that_it_touches():
    rng = np.random.default_rng(0)
    for _ in range(50):
        mask = np.zeros((128, 256), bool)
        row, column = rng.integers(128), rng.integers(256)
        mask[row, column] = True
        assert np.argwhere(marked_patches(coarse_mask(mask), (8, 16))).tolist() == [[row // 16, column // 16]]


def test_a_marked_false_alarm_passes_although_the_shared_heads_take_it_for_a_defect(sites, shared_head, tmp_path):
    site = sites[2]
    photo = Photo.checked(stains(tmp_path / "stains", 1, 1.3)[0])
    before, after = (
        each.personalize(Published(shared_head, NO_THRESHOLD)) for each in (site, replace(site, accepted=(photo,)))
    )
    assert before.predict(photo.path).is_defective and not after.predict(photo.path).is_defective


def test_a_site_that_is_taken_out_leaves_no_head_behind(head_run, tmp_path, capsys):
    main(["exclude", "--model", f"{head_run}/out/default", "--sites", "0", "--output_dir", f"{tmp_path}/without"])
    assert "without the trained head" in capsys.readouterr().out
    assert not load_stored(tmp_path / "without").model.heads.size
    model = load_model(tmp_path / "without/sites/b")
    assert model.model.parts == [model.model.bank] and model.model.adopted.tolist() in ([], [2])
    assert model.predict(head_run / "plants/b/NG/Stain/n0.png").is_defective


@pytest.mark.parametrize("name", ["head_first", "votes", "fold_shares", "distance_scale", "kind_directions"])
def test_arrays_that_do_not_fit_are_refused(head_run, name):
    model = load_model(head_run / "out/default/sites/a").model
    with pytest.raises((FedRobustError, TypeError)):
        model.load(model.dump() | {name: model.dump()[name][1:]})


def test_recommended_trains_a_head_unless_it_is_private_or_to_share_rows():
    assert load_config("recommended").detector == "head"
    private = load_config("recommended", {"differential_privacy.epsilon": 5, "model.params.rounds": 3})
    assert (
        private.detector == "private_lesson" and not private.method.trains_weights and not private.method.shares_scores
    )
    assert not list(substitutions(private))  # it is the head's own private form
    assert load_config("recommended", {"model.lessons_only": False}).method.sends_rows
    assert not load_config("recommended", {"model.detector": "lessons"}).method.sends_rows
    assert not small_config(model__detector="head").method.shares_scores
    with pytest.raises(FedRobustError, match="head shares no rows"):
        load_config("recommended", {"model.detector": "head", "model.lessons_only": False})


@pytest.mark.slow
def test_a_bundle_and_an_onnx_file_score_as_the_model_does(head_run, tmp_path):
    model = head_run / "out/default/sites/a"
    image = head_run / "plants/c/NG/dot/7_0.png"
    main(["export", "--model", str(model), "--output_dir", f"{tmp_path}/bundle"])
    main(["export", "--model", str(model), "--output_dir", f"{tmp_path}/onnx", "--format", "onnx", str(image)])
    script = (
        "import sys; sys.modules['torch'] = None; import fedrobust; "
        "found = fedrobust.load_model(sys.argv[1]).predict(sys.argv[2]); print(found.score, found.kind)"
    )
    score, kind = python("-c", script, tmp_path / "bundle", image).stdout.split()
    assert (float(score), kind) == (pytest.approx(load_model(model).predict(image).score, rel=1e-2), "dot")


@pytest.mark.slow
def test_a_site_with_too_few_photos_or_no_defect_stops_nobody(run, tmp_path):
    plants = write_plants(tmp_path / "plants")
    for path in sorted(plants.glob("c/OK/*"))[3:]:
        path.unlink()
    shutil.rmtree(plants / "b/NG")
    (plants / "a/NG").rename(plants / "dents")
    (plants / "a/NG").mkdir()
    (plants / "dents").rename(plants / "a/NG/Dent (large)")
    found = run(**HEAD, data__root=plants, model__params={"rounds": 2, "kinds": "DENT  (large)"})
    assert [site["kinds_from_others"] for site in found["clients"].values()] == [[], ["dent (large)"], []]
    assert not found["dropped_clients"] and found["clients"]["0"]["federated"]["escape_rate"] < 0.5
