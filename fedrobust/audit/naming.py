"""Pairs the models of a command line with their weights and their names."""

from collections.abc import Sequence
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.report.audit_record import Source


def _short_names(labels: Sequence[str]) -> list[str]:
    """Paths without the folders that all of them share, at either end."""
    parts = [Path(label).parts for label in labels]
    if len(parts) == 1:
        return [parts[0][-1]]
    for _ in range(2):
        while all(len(each) > 1 and each[0] == parts[0][0] for each in parts):
            parts = [each[1:] for each in parts]
        parts = [each[::-1] for each in parts]
    return ["/".join(each) for each in parts]


def name_sources(models: Sequence[str], weights: Sequence[Path], names: Sequence[str]) -> list[Source]:
    """One model may go with several files of weights, and one file with several models."""
    count = max(len(models), len(weights))
    require(
        len(models) in (1, count) and len(weights) in (0, 1, count), "--weights: give one file, or one for each model"
    )
    paths = [Path(model).expanduser() for model in models]
    models = [str(path.resolve()) if path.is_dir() else model for path, model in zip(paths, models, strict=True)]
    by_file = len(weights) > len(set(models))
    names = names or _short_names([str(file.absolute().with_suffix("")) for file in weights] if by_file else models)
    require(len(set(names)) == len(names) == count, f"--names: each of the {count} models needs a name of its own")
    files: Sequence[Path | None] = [file.absolute() for file in weights] if weights else [None]
    return [
        Source(name=name, model=models[i % len(models)], weights=files[i % len(files)]) for i, name in enumerate(names)
    ]
