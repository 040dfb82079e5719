"""The public surface is as `tests/surface.txt` has it, so that no change to it goes unnoticed."""

import re
import sys

import pytest
from helpers import REPOSITORY, python
from surface import surface

from fedrobust.cli import COMMANDS, main


def test_the_public_surface_is_as_pinned():
    assert sorted(surface()) == (REPOSITORY / "tests/surface.txt").read_text().splitlines()


def test_help_loads_nothing_heavy():
    code = """
import contextlib, sys, fedrobust.cli as cli
for words in [*cli.COMMANDS, "audit detector", "audit classifier"]:
    with contextlib.suppress(SystemExit):
        cli.main([*words.split(), "--help"])
print({"torch", "flwr", "ray", "pandas", "matplotlib", "scipy"} & set(sys.modules))"""
    printed = python("-c", code).stdout
    assert printed.count("usage: fedrobust") == len(COMMANDS) + 2 and printed.endswith("set()\n")


@pytest.mark.parametrize(
    ("words", "module", "extra"),
    [
        ("serve --model m --output_dir o", "prometheus_client", "serve"),
        ("dashboard", "streamlit", "dashboard"),
        ("audit detector --model m --output_dir o", "captum", "audit"),
        ("export --format onnx --model m --output_dir o", "onnxruntime", ""),
    ],
)
def test_a_missing_extra_names_what_to_install(monkeypatch, words, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(
        SystemExit, match=f"needs {module}.*pip install " + re.escape(f'".[{extra}]"' if extra else '"."')
    ):
        main(words.split())
