"""Prints the public surface: each name that the user docs show, and each flag and key."""

import argparse
import importlib
import inspect
import re

from helpers import REPOSITORY, SCRIPTS

from fedrobust.audit.settings import load_audit_config
from fedrobust.cli import COMMANDS
from fedrobust.config.keys import Config
from fedrobust.methods.registry import ATTACKS
from fedrobust.robustness.defences import DEFENCES

API = (REPOSITORY / "docs/api.md").read_text()
MODULES = dict(re.findall(r"^\| `(fedrobust[\w.]*)` \| (.*) \|$", API, re.MULTILINE))
MEMBERS = dict(re.findall(r"^\| `([A-Z]\w+)` \| (.*) \|$", API, re.MULTILINE))


def signature(thing):
    found = inspect.signature(thing)
    return str(
        found.replace(
            parameters=[p.replace(annotation=p.empty) for p in found.parameters.values()], return_annotation=found.empty
        )
    )


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for kind, inner in action.choices.items():
                yield from flags(f"{name} {kind}", inner)
        elif action.dest != "help":
            yield f"command {name} {(action.option_strings or [action.dest])[0]} = {action.default}"


def keys(prefix, tree):
    for key, value in tree.items():
        yield from keys(f"{prefix}{key}.", value) if value and isinstance(value, dict) else [f"{prefix}{key} = {value}"]


def surface():
    for path, listed in MODULES.items():
        module = importlib.import_module(path)
        assert set(module.__all__) == set(re.findall(r"`(\w+)`", listed)), path
        for name in module.__all__:
            thing = getattr(module, name)
            made_by_us = name in ("Detector", "Prediction", "Run", "FedRobustError", "Settings", "SiteImages", "Sums")
            yield f"python {path}.{name}{'' if made_by_us else signature(thing)}"
            for member in re.findall(r"`(\w+)", MEMBERS.get(name, "")):
                found = getattr(thing, member, None)
                assert found or member in inspect.get_annotations(thing) or f"self.{member}" in inspect.getsource(thing)
                yield f"python {path}.{name}.{member}{signature(found) if inspect.isfunction(found) else ''}"
    scripts = [name for path in SCRIPTS.glob("*.py") for name in re.findall(r'run_command\("(\w+)"', path.read_text())]
    for name in {*COMMANDS, *scripts}:
        importlib.import_module(f"fedrobust.commands.{name}").add_arguments(parser := argparse.ArgumentParser())
        yield from flags(name, parser)
    yield from keys("config ", Config().model_dump(mode="json"))
    for kind in ("detector", "classifier"):
        yield from keys(f"audit {kind} ", load_audit_config(kind, None, {}).model_dump(mode="json"))
    yield from (f"rule {name}" for name in DEFENCES)
    yield from (f"attack {name}" for name in ATTACKS)


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
