"""Atomic writes, and the readers for JSON and YAML."""

import csv
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import yaml

from fedrobust.core.errors import DamagedFile, FedRobustError, require
from fedrobust.core.limits import MAX_SETTINGS_BYTES, MAX_SETTINGS_VALUES, MAX_TABLE_BYTES, MAX_TABLE_VALUES

_MOST_PACKING = 200
# Text that was pasted from a web page has no-break spaces.
_PASTED_SPACES = re.compile(r"(^|[:,-])[ \xa0]+|(?<![ \xa0])[ \xa0]++(#|\r?$)", re.MULTILINE)
_FORMULA = re.compile(r"(?!([+-]\d+\.\d+|-)\Z)[=+\-@\t\r]")  # but for a signed number, or a lone dash


def read_limited(path: Path, most_bytes: int) -> bytes:
    """The file's content. A larger file is refused unread, and a pipe once it has given that much."""
    too_large = f"{path}: is over the limit of {most_bytes:,} bytes"
    require(path.stat().st_size <= most_bytes, too_large)
    with path.open("rb") as file:
        content = file.read(None if path.is_file() else most_bytes + 1)
    require(len(content) <= most_bytes, too_large)
    return content


def flush(path: Path) -> None:
    """Write a file's content, or a folder's list of names, to the disk, so that it survives a power cut."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path, durable: bool = False) -> Iterator[IO[bytes]]:
    """Open a file that appears at `path` whole or not at all. `durable` also survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
        if durable:
            flush(path.parent)
    except OSError as error:
        error.filename = str(path)  # a full disk names no file, and other errors the temporary one
        raise
    finally:
        with suppress(OSError):
            temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = False) -> None:
    with atomic(path, durable) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object, durable: bool = False) -> None:
    write_text(path, json.dumps(value, indent=4, sort_keys=True, allow_nan=False) + "\n", durable)


def write_arrays(path: Path, arrays: dict[str, Any], durable: bool = False) -> None:
    with atomic(path, durable) as file:
        np.savez(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            unpacked = sum(member.file_size for member in arrays.zip.infolist())
            require(unpacked <= _MOST_PACKING * path.stat().st_size + 2**24, f"it would unpack to {unpacked:,} bytes")
            found = dict(arrays)
        require(all(isinstance(array, np.ndarray) for array in found.values()), "it holds other files than arrays")
        return found
    except Exception as error:  # NumPy, zipfile and the decompressors each raise several kinds
        raise FedRobustError(f"{path}: cannot be loaded: {getattr(error, 'strerror', None) or error}") from error


def csv_line(row: Sequence[object]) -> str:
    """One row of `write_csv`."""
    cells = [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
    line = io.StringIO()
    csv.writer(line).writerow(cells)  # it quotes a carriage return only while its own line ending has one
    return line.getvalue().removesuffix("\r\n") + "\n"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with atomic(path) as file:
        for row in chain([header], rows):
            file.write(csv_line(row).encode(errors="backslashreplace"))


def read_csv(path: Path) -> list[dict[str, str]]:
    """What `write_csv` was given."""
    with path.open(encoding="utf-8", newline="") as file:
        return [
            {name: text[1:] if text[:1] == "'" and _FORMULA.match(text[1:]) else text for name, text in row.items()}
            for row in csv.DictReader(file, restval="")
        ]


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        require(key not in mapping, f"the key {key!r} is given twice; keep one")
        mapping[key] = value
    return mapping


def read_json(path: Path) -> Any:
    try:
        content = read_limited(path, MAX_TABLE_BYTES)
    except OSError as error:
        raise FedRobustError(f"{path}: {error.strerror}") from error
    values = sum(map(content.count, (b",", b"[", b"{")))
    require(values <= MAX_TABLE_VALUES, f"{path}: is over the limit of {MAX_TABLE_VALUES:,} values")
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{path}: not valid JSON: {error}") from error


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of our own JSON files, unless a later release wrote it."""
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    require(isinstance(version, int), f"{path}: has no format_version, so fedrobust did not write it")
    require(
        content["format_version"] <= newest,
        f"{path}: has format version {version}, and this release reads up to {newest}; upgrade fedrobust",
    )
    return content


def _expanded_size(document: yaml.Node) -> int:
    """The number of values that a document stands for. With aliases, a few lines can stand for billions."""

    @cache
    def size(node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return 1
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        return 1 + sum(map(size, children))

    return size(document)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert: `1e-5` is a number, a folder `010` a name."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        require(_expanded_size(node) <= MAX_SETTINGS_VALUES, f"it is over the limit of {MAX_SETTINGS_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def parse_yaml(text: bytes | str, source: object) -> Any:
    require(len(text) <= MAX_SETTINGS_BYTES, f"{source}: is over the limit of {MAX_SETTINGS_BYTES:,} bytes")
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        return yaml.load(_PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), text), _TextLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = re.sub(r'"<\w+ string>", ', "", " ".join(str(error).split()))
        raise FedRobustError(f"{source}: not valid YAML: {cause}") from error


def copy_file(source: Path, target: Path, durable: bool = False) -> None:
    with source.open("rb") as old, atomic(target, durable=durable) as new:
        shutil.copyfileobj(old, new)
