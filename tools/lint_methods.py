"""Checks that no code outside `fedrobust/methods` knows one method from another.

Such code may not compare anything with a method's name, ask a model or a method for its class, or import from one
method's folder. It asks the `Method` or the `Model` instead, so that a new method needs no change elsewhere.

    python tools/lint_methods.py fedrobust
"""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_BASE_CLASSES = {"Model", "Method"}
# The documented key `model.lessons_only` belongs to one method, so the code that reads it must name that.
_MAY_COMPARE_NAMES = {"config/keys.py", "config/files.py"}


def _last_name(node: ast.AST) -> str:
    """`b` of the expression `a.b` or `b`."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _subclasses(modules: list[ast.Module]) -> set[str]:
    classes = [node for module in modules for node in ast.walk(module) if isinstance(node, ast.ClassDef)]
    found = set(_BASE_CLASSES)
    while True:
        children = {each.name for each in classes if found.intersection(map(_last_name, each.bases))}
        if children <= found:
            return found - _BASE_CLASSES
        found |= children


def _constants_for(names: set[str], modules: list[ast.Module]) -> set[str]:
    """The constants that hold one of these names."""
    assignments = [node for module in modules for node in module.body if isinstance(node, ast.Assign)]
    return {
        _last_name(target)
        for node in assignments
        for target in node.targets
        if isinstance(node.value, ast.Constant) and node.value.value in names
    }


def _compared(node: ast.AST) -> Iterator[ast.AST]:
    """What a comparison, an `isinstance` or a `case` tests against, taken out of any tuple or union."""
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
    elif isinstance(node, ast.Call) and _last_name(node.func) in ("isinstance", "issubclass"):
        operands = node.args[1:]
    elif isinstance(node, ast.MatchValue):
        operands = [node.value]
    elif isinstance(node, ast.MatchClass):
        operands = [node.cls]
    else:
        operands = []
    while operands:
        operand = operands.pop()
        if isinstance(operand, ast.Tuple | ast.List | ast.Set):
            operands += operand.elts
        elif isinstance(operand, ast.BinOp):
            operands += [operand.left, operand.right]
        else:
            yield operand


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


@dataclass(frozen=True)
class Rule:
    """The names of the methods, the constants that hold one, and the classes of models and methods."""

    methods: set[str]
    constants: set[str]
    classes: set[str]

    def breaches(self, node: ast.AST, may_compare_names: bool) -> Iterator[str]:
        for module in _imported(node):
            if any(f"{module}.".startswith(f"fedrobust.methods.{method}.") for method in self.methods):
                yield f"imports {module} from a method's folder"
        for operand in _compared(node):
            is_literal = isinstance(operand, ast.Constant) and operand.value in self.methods
            if (is_literal or _last_name(operand) in self.constants) and not may_compare_names:
                yield f"branches on the name {ast.unparse(operand)}"
            if _last_name(operand) in self.classes:
                yield f"branches on the class {ast.unparse(operand)}"


def breaches(package: Path) -> Iterator[str]:
    modules = {path: ast.parse(path.read_bytes()) for path in sorted(package.rglob("*.py"))}
    outside = {path: module for path, module in modules.items() if not path.is_relative_to(package / "methods")}
    methods = {path.parent.name for path in package.glob("methods/*/__init__.py")}
    rule = Rule(methods, _constants_for(methods, list(outside.values())), _subclasses(list(modules.values())))
    for path, module in outside.items():
        may_compare_names = path.relative_to(package).as_posix() in _MAY_COMPARE_NAMES
        for node in ast.walk(module):
            for breach in rule.breaches(node, may_compare_names):
                yield f"{path}:{node.lineno}: {breach}"


if __name__ == "__main__":
    sys.exit("\n".join(breaches(Path(sys.argv[1]))) or None)
