"""The rule of `make lint` that only `methods/` knows one method from another."""

import pytest
from helpers import REPOSITORY, python


def lint(package, code):
    (package / "methods/lessons").mkdir(parents=True)
    (package / "methods/lessons/__init__.py").write_text(
        "class Bank(Model): ...\nclass Sharp(base.Bank): ...\nknows = isinstance(model, Sharp)"
    )
    (package / "names.py").write_text("TAUGHT = 'lessons'")
    (package / "other.py").write_text(code)
    return python(REPOSITORY / "tools/lint_methods.py", package)


@pytest.mark.parametrize(
    "code",
    [
        "config.detector == 'lessons'",
        "kind in ('other', 'lessons')",
        "kind != names.TAUGHT",
        "match kind:\n  case 'lessons': pass",
        "isinstance(model, int | Sharp)",
        "type(model) is models.Bank",
        "match model:\n  case Bank(): pass",
        "from fedrobust.methods import lessons",
        "import fedrobust.methods.lessons.bank",
    ],
)
def test_code_that_knows_one_method_is_named(tmp_path, code):
    result = lint(tmp_path, code)
    assert result.returncode == 1
    assert [line.split(":")[0] for line in result.stderr.splitlines()] == [str(tmp_path / "other.py")]


def test_code_that_asks_the_interface_passes(tmp_path):
    code = "from fedrobust.methods import Method\nisinstance(found, Model)\nours.detector == theirs.detector"
    assert lint(tmp_path, code).returncode == 0
