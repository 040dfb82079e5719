"""Under privacy, what one image or one group of images can change."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import joined_sites, write_plants
from PIL import Image

from fedrobust import FedRobustError
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.planning.assignment import make_plans
from fedrobust.updates.messages import Request

RELEASED = Whitening(np.random.default_rng(0).standard_normal((384, 8)).astype(np.float32))


def releases(site, model=RELEASED):
    return {name: site.exact(Request(name, 1, model)) for name in ("count", "moments", "scores")}


@pytest.mark.parametrize("layout", ["plants", "folders", "manifest"])
def test_one_more_image_moves_one_budget_by_at_most_one(make_config, remembered, tmp_path, layout):
    source, data = sorted(write_plants(tmp_path / "all", "a").glob("a/OK/*")), tmp_path / "data"
    (folder := data / "a" / ("train/good" if layout == "folders" else "OK")).mkdir(parents=True)
    settings = {"data__root": data} | ({"federated__partitioning": "folders"} if layout == "folders" else {})
    lines, splits, before, moves = ["path,site,label,split"], ["train", "", "", "test", "calibration"], None, []
    for at, path in enumerate(source[:12]):
        Image.open(path if at % 4 else source[1]).point(lambda value, at=at: value + at % 5).save(folder / path.name)
        if layout == "manifest":
            lines.append(f"a/OK/{path.name},a,OK,{splits[at % 5]}")
            (data / "list.csv").write_text("\n".join(lines))
            settings = {"data__root": None, "data__manifest": data / "list.csv"}
        if at >= 2:
            (site,) = joined_sites(make_config(**settings, differential_privacy={"epsilon": 1}), tmp_path)
            after = releases(site)
            moves += [tuple(round(np.linalg.norm(after[k] - before[k]), 4) for k in after)] if before else []
            before = after
    assert {(1, 1, 0)} < set(moves) <= {(0, 0, 0), (1, 1, 0), (0, 0, 1)}


def test_a_site_whose_images_all_fall_to_the_hold_out_still_releases_them_as_that(make_config, remembered, tmp_path):
    sites = joined_sites(make_config(differential_privacy={"epsilon": 1}, federated__num_clients=50), tmp_path)
    found = {(each["count"].item(), round(np.linalg.norm(each["scores"]))) for each in map(releases, sites)}
    assert found == {(1, 0), (0, 1)} and all(site.photos for site in sites)


def test_a_whole_group_moves_the_releases_no_more_than_the_noise_allows_for(make_config, remembered, tmp_path):
    settings = {"data__root": write_plants(tmp_path / "plants", "a"), "data__group_pattern": r"(\d)\.png"}
    settings |= {"model__detector": "lessons", "differential_privacy": {"epsilon": 5, "unit": "group"}}
    (site,), model, most = joined_sites(make_config(**settings), tmp_path), SharedLessons(RELEASED), 0
    shares = {"count": 0.03, "moments": 0.97, "scores": 1, "lessons": 1}
    for group in "0123456789":
        rest = {
            part: [p for p in getattr(site, part) if p.group != group] for part in ("photos", "held_out", "defects")
        }
        moved = (site.exact(Request(k, 1, model)) - replace(site, **rest).exact(Request(k, 1, model)) for k in shares)
        most = max(most, sum(share * each @ each for share, each in zip(shares.values(), moved, strict=True)))
    assert most == pytest.approx(2) and site.guarantee.site_std(1, 8) == pytest.approx(2**0.5 * 0.892, rel=0.01)


def test_new_photos_of_a_protected_group_find_its_budget_spent(run, make_config, tmp_path):
    plants, privacy = write_plants(tmp_path / "plants", "ab"), {"epsilon": 50, "unit": "group"}
    settings = {"data__root": plants, "data__group_pattern": r"\w/\w+/\w+"}
    settings["differential_privacy"] = privacy | {"ledger_dir": tmp_path / "ledger", "lifetime_epsilon": 60}
    assert run(**settings)["privacy"]["unit"] == "group"
    for path in plants.glob("*/OK/*"):
        Image.open(path).rotate(180).save(path)
    with pytest.raises(FedRobustError, match="have spent epsilon 50"):
        run(**settings)
    settings["differential_privacy"] |= {"unit": "image", "epsilon": 1}
    with pytest.raises(FedRobustError, match="protected groups of default whole"):
        run(**settings)
    with pytest.raises(FedRobustError, match="refuses to release single images"):
        joined_sites(make_config(**settings), tmp_path)[0].answer(Request("count", 1, share=0.03))


@pytest.mark.parametrize(("pattern", "reason"), [(None, "is in no group"), (r"\d\.png", "lies at the sites a and b")])
def test_groups_that_the_guarantee_cannot_cover_are_refused(run, tmp_path, pattern, reason):
    settings = {"data__root": write_plants(tmp_path / "plants", "ab"), "data__group_pattern": pattern}
    with pytest.raises(FedRobustError, match=reason):
        run(**settings, differential_privacy={"unit": "group"})


def test_a_file_in_two_categories_is_said_to_spend_twice(make_config, own_parts, tmp_path):
    shutil.copytree(own_parts / "plate", own_parts / "again")
    plans = make_plans(make_config(data__root=own_parts, differential_privacy={"epsilon": 1}), tmp_path)
    assert ["spend 2 times this epsilon" in str(plan.notes) for plan in plans] == [True, True]


def test_copies_of_defects_cannot_merge_other_groups(make_config, tmp_path):
    plants = write_plants(tmp_path / "plants", "a")
    shutil.copytree(plants / "a/NG", plants / "a/NG/Review")
    settings = {"data__root": plants, "data__group_pattern": r"Review|\w+\.png", "model__detector": "lessons"}
    with pytest.raises(FedRobustError, match="is a copy of"):
        make_plans(make_config(**settings, differential_privacy={"unit": "group"}), tmp_path)
    (plan,) = make_plans(make_config(**settings), tmp_path)
    assert {photo.group for photo in plan.sites[0].teaching} == {"review"}  # in any case, as a manifest's groups are


def test_a_file_that_changes_after_joining_is_never_released(make_config, tmp_path):
    plants = write_plants(tmp_path / "plants", "a")
    (site,) = joined_sites(make_config(data__root=plants, differential_privacy={"epsilon": 1}), tmp_path)
    shutil.copy(plants / "a/NG/n0.png", site.photos[0].path)
    assert site.exact(Request("count", 1)) == len(site.photos) - 1


def test_repeats_stay_together_beside_a_private_sites_own_bank(make_config, tmp_path):
    plants = write_plants(tmp_path / "plants", "a")
    for path, level in [(path, level) for path in plants.glob("a/OK/*") for level in (1, 2, 3)]:
        Image.open(path).point(lambda value, level=level: value + level).save(path.with_stem(f"{path.stem}_{level}"))
    config = make_config(data__root=plants, aggregation__strategy="robust", differential_privacy={"epsilon": 1})
    (site,) = make_plans(config, tmp_path)[0].sites
    bank, held_out = ({photo.path.name[:2] for photo in photos} for photos in (site.photos, site.held_out))
    assert held_out and not bank & held_out
