import importlib
import json
import re
import shlex
import shutil

import numpy as np
import pytest
import yaml
from helpers import FIXTURES, REPOSITORY, SMALL_FLAGS, doc_commands, draw_frames, python, write_plants
from PIL import Image
from safetensors.torch import save_file

from fedrobust import load_model
from fedrobust.audit.evasions import EVASIONS
from fedrobust.audit.settings import load_audit_config
from fedrobust.audit.shifts import SHIFTS
from fedrobust.cli import COMMANDS, main
from fedrobust.config.files import load_config
from fedrobust.config.keys import Config
from fedrobust.methods.registry import ATTACKS
from fedrobust.planning.timeline import load_timeline
from fedrobust.robustness.defences import DEFENCES
from fedrobust.study.grid import load_study

PAGES = {path: path.read_text("utf-8") for path in [*REPOSITORY.glob("*.md"), *sorted(REPOSITORY.glob("docs/*.md"))]}


def page(name):
    return PAGES[REPOSITORY / "docs" / f"{name}.md"]


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def commands(block):
    return [
        shlex.split(line, comments=True)
        for line in block.replace("\\\n", "").splitlines()
        if shlex.split(line, comments=True)
    ]


def smaller(words):
    """The same command, with settings that make it quick."""
    few = ["training.ray_workers=0", "data.synthetic={train_images: 40, test_images: 4, variants: 2}"]
    brief = [
        "adversarial={images: 2, norms: linf, linf: 0.01, l2: 1, steps: 2, restarts: 0, queries: 2, attacks: square}"
    ]
    extra = {
        "simulate": [*SMALL_FLAGS, *few],
        "timeline": [*SMALL_FLAGS, "training.ray_workers=0", "data.synthetic={train_images: 40, test_images: 24}"],
        "study": [*SMALL_FLAGS, *few, "study.seeds=[0]"],
        "audit privacy": ["--runs", "1", "--trials", "50", *SMALL_FLAGS, *few],
        "audit detector": [
            "--set",
            *brief,
            "shifts.images=2",
            "explanations.methods=grad_cam",
            "explanations.images=1",
        ],
        "audit classifier": ["--set", "adversarial.attacks=pgd"],
    }
    return [*words[1:], *extra.get(" ".join(words[1:3]), extra.get(words[1], []))]


@pytest.mark.slow
def test_every_example_runs(parts, remembered, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "fedrobust.compat.streamlit_server.bootstrap.run", lambda *_: None
    )  # test_dashboard.py serves it
    for name, source in {
        "images": "test/stain",
        "defects": "test/stain",
        "good": "test/good",
        "confirmed": "train/good",
        "classes": "test",
    }.items():
        shutil.copytree(parts / "plate" / source, name)
    for path in tmp_path.glob("classes/*/*"):
        Image.open(path).resize((16, 16)).save(path)
    shutil.copy(parts / "plate/train/good/0000.png", "part.png")
    write_plants(tmp_path / "plants", "ab")
    draw_frames(tmp_path / "new_parts", seed=9, count=2)
    shell = [
        b
        for path, text in PAGES.items()
        if path.stem != "deployment"
        for b in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    ]
    done = []
    for words in (words for block in shell if not block.startswith("# Needs") for words in commands(block)):
        if words == ["make", "demo"]:
            words = [
                "fedrobust",
                "simulate",
                *shlex.split(re.search("fedrobust.simulate (.*)", (REPOSITORY / "Makefile").read_text())[1]),
            ]
        assert words[0] == "fedrobust" or words == ["make", "test"], words
        if words[0] == "fedrobust" and words not in done:
            main(smaller(words))
            done.append(words)
    assert len(done) > 15
    capsys.readouterr()
    for block in blocks("python"):
        exec(block, {})
        printed = capsys.readouterr().out.splitlines()
        assert all(said in printed for said in re.findall(r"print\(.*\)  # (.*)", block))
    assert not [block for text in PAGES.values() for block in re.findall(r"```\n(?:fedrobust|make|python|flwr) ", text)]


def test_downloads_are_reduced_to_the_copies_that_were_measured(shared, tmp_path):
    """The downloads are stood in for by those copies, laid out as their makers do."""
    measured = shared / "data/inspection"
    (tmp_path / "bottle").symlink_to(measured / "bottle")
    for path in measured.glob("commutator/t*/*/*"):
        item, surface = path.stem.split("_")
        mask = measured / f"commutator/ground_truth/crack/{path.stem}_mask.png"
        for name in (item, *{"kos01": ["kos26"], "kos27": ["kos34"]}.get(item, [])):
            (folder := tmp_path / "commutator" / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / f"{surface}.jpg")
            (Image.open(mask) if mask.exists() else Image.new("L", (8, 8))).save(folder / f"{surface}_label.bmp")
    for name in ("bottle", "commutator"):
        done = python(REPOSITORY / "experiments/scripts/reduce_data.py", name, tmp_path / name, tmp_path / "DATA")
        assert done.returncode == 0, done.stderr
        files = sorted(path.relative_to(measured) for path in measured.glob(f"{name}/*/*/*"))
        assert sorted(path.relative_to(tmp_path / "DATA") for path in tmp_path.glob(f"DATA/{name}/*/*/*")) == files
        for file in files[::25]:
            ours, theirs = (np.asarray(Image.open(root / file), float) for root in (tmp_path / "DATA", measured))
            assert ours.shape == theirs.shape and np.abs(ours - theirs).mean() <= (file.suffix == ".jpg")


@pytest.mark.slow
def test_the_guide_for_plants(shared, weights, tmp_path, monkeypatch):
    """With ResNet-18 in place of DINOv2, for time."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "DATA").symlink_to(shared / "data/inspection")
    (_, arrange), (fit, *rest) = map(commands, doc_commands("plants"))
    assert python(REPOSITORY / arrange[1], *arrange[2:]).returncode == 0
    homes = {(path.name[:5], path.parts[-3]) for path in tmp_path.glob("plants/*/*/*")}
    assert len(homes) == len(dict(homes))
    main([*fit[1:], "model.backbone=resnet18", "preprocessing.size=[96, 240]", "training.ray_workers=0"])
    for words in rest:
        main(words[1:])
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", None)
    for site in json.loads((tmp_path / "run/summary.json").read_text())["categories"]["default"]["clients"].values():
        model, verdict = load_model(f"models/{site['name']}"), site["verdict"]
        alarms = np.array(
            [found.is_defective for found in model.predict_batch(tmp_path.glob(f"unseen/{site['name']}/*"))]
        )
        low, high = verdict["false_alarms"]["federated"]["interval"]
        assert int(low * len(alarms)) <= alarms.sum() <= high * len(alarms)  # the interval, in whole images
        assert high < 0.8 and verdict["caught"]["images"] == 5 and not site["rows_sent"]


def test_the_page_on_extending(docs_package, tmp_path, monkeypatch, remembered):
    monkeypatch.chdir(tmp_path)
    save_file(importlib.import_module("mypkg").tiny().state_dict(), "tiny.safetensors")
    (words,) = commands(doc_commands("extending")[0])
    main([*words[1:], "training.ray_workers=0", "data.synthetic={train_images: 20, test_images: 2}"])
    model = load_model("outputs/mine/synthetic_plate")
    honest, shifted = model.shared.rows[20:], model.shared.rows[:20]
    assert (
        model.shared.rows.shape == (100, 16)
        and shifted.mean() > honest.mean()
        and model.predict(FIXTURES / "part.png").score
    )


@pytest.mark.parametrize("block", blocks("yaml"))
def test_yaml_examples_load(block, tmp_path):
    (tmp_path / "c.yaml").write_text(block)
    keys, attack = yaml.safe_load(block), {"attack.type": "noise"} if "hostile" in block else {}
    load = load_study if "study" in keys else load_timeline if "timeline" in keys else load_config
    assert load(tmp_path / "c.yaml", attack)


def test_every_key_rule_attack_and_command_is_documented():
    for section, keys in Config().model_dump().items():
        assert f"`{section}`" in page("configuration")
        assert all(f"`.{key}" in page("configuration") for key in (keys if isinstance(keys, dict) else ())), section
    assert [name for name in (*DEFENCES, *ATTACKS) if f"`{name}`" not in page("robustness")] == []
    for section, keys in load_audit_config("detector", None, {}).model_dump().items():
        assert all(
            re.search(rf"[`.]{key}`", page("audit")) for key in (keys if isinstance(keys, dict) else [section])
        ), section
    assert all(f"`{name}`" in page("audit") + page("classifiers") for name in (*SHIFTS, *EVASIONS))
    assert all(f"`{name}" in page("api") for name in COMMANDS)


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]*))?\)", text):
            linked = (path.parent / target).resolve() if target else path
            assert linked.exists(), (path, target)
            headings = re.findall(r"^#+ (.*)", PAGES.get(linked, "").lower(), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path
