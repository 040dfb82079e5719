import importlib
import re
import shutil

import pytest
import yaml
from helpers import REPOSITORY

from fedrobust.config import Config
from fedrobust.config_files import load_config
from fedrobust.robustness.attacks import ATTACKS
from fedrobust.robustness.defences import DEFENCES
from fedrobust.study.grid import load_study

PAGES = {path: path.read_text("utf-8") for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]}


def page(name):
    return PAGES[REPOSITORY / "docs" / f"{name}.md"]


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def test_python_examples_run_and_print_what_they_say(run, parts, tmp_path, monkeypatch, capsys):
    run()
    shutil.copytree(tmp_path / "out/plate", tmp_path / "outputs/demo/synthetic_plate")
    shutil.copy(parts / "plate/train/good/0000.png", tmp_path / "part.png")
    monkeypatch.chdir(tmp_path)
    for block in blocks("python"):
        exec(block, {})
        printed = capsys.readouterr().out.splitlines()
        assert all(said in printed for said in re.findall(r"print\(.*\)  # (.*)", block))


@pytest.mark.parametrize("block", blocks("yaml"))
def test_yaml_examples_load(block, tmp_path):
    (tmp_path / "c.yaml").write_text(block)
    assert (load_study if "study" in yaml.safe_load(block) else load_config)(tmp_path / "c.yaml", {})


def test_every_key_rule_attack_and_public_name_is_documented():
    for section, keys in Config().model_dump().items():
        assert f"`{section}`" in page("configuration")
        assert all(f"`.{key}" in page("configuration") for key in (keys if isinstance(keys, dict) else ())), section
    assert [name for name in (*DEFENCES, *ATTACKS) if f"`{name}`" not in page("robustness")] == []
    rows = re.findall(r"^\| `(fedrobust[\w.]*)` \| (.*) \|$", page("api"), re.MULTILINE)
    assert len(rows) == 7
    for module, names in rows:
        assert set(importlib.import_module(module).__all__) == set(re.findall(r"`(\w+)`", names))


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]*))?\)", text):
            linked = (path.parent / target).resolve() if target else path
            assert linked.exists(), (path, target)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in PAGES[linked].lower(), (path, anchor)
