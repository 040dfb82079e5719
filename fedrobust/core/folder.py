"""An output folder that one command owns at a time, and in which a kill loses nothing that was finished.

Files are made in a scratch folder, and one rename commits them all. Whoever comes next, to read or to write, finishes
moving them into place. A mark is committed with them and goes when the command ends, so the same command, started
again after a kill, may replace what it had written.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import flush, read_versioned, write_json
from fedrobust.core.hashing import digest

SHARE = "share"  # the folder that a guarantee covers
PRIVACY_REPORT = "privacy_report.json"  # the mark of that folder
# These are deleted or moved, so they have names that no other program would give its own files.
SCRATCH = ".fedrobust-partial"
_LOCK = ".fedrobust-lock"
_STAGED = ".fedrobust-staged"
_INCOMING = ".fedrobust-incoming"  # finished files on their way into place
_STALE = ".fedrobust-stale"  # within it: an empty file for each old one that is to go
_UNFINISHED = ".fedrobust-unfinished"
_MADE = ".fedrobust-files.json"  # lists what was published into the folders that a command replaces whole
_MADE_VERSION = 1
_LEVELS = 4  # from a site's model up to its run's folder

_command = ContextVar("command", default="")


class FolderInUse(FedRobustError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"{folder}: another run is writing to this folder")


@contextmanager
def as_command(*arguments: object) -> Iterator[None]:
    """Says what the same command is. The outermost call counts."""
    token = _command.set(_command.get() or digest(Path.cwd(), *arguments))
    try:
        yield
    finally:
        _command.reset(token)


def _upwards(folder: Path) -> list[Path]:
    return [folder.absolute(), *folder.absolute().parents][:_LEVELS]


def was_cut_off(folder: Path) -> bool:
    """This very command has written here, and did not reach its end."""
    settle(folder)
    marks = (each / _UNFINISHED for each in _upwards(folder))
    return any(mark.is_file() and mark.read_text() == _command.get() != "" for mark in marks)


def refuse_finished(markers: Iterable[Path], overwrite: bool) -> None:
    for marker in markers:
        require(
            was_cut_off(marker.parent) or overwrite or not marker.exists(),
            f"{marker}: already holds finished work; choose another --output_dir, or pass --overwrite",
        )


def refuse_shared(folder: Path) -> None:
    for each in (folder.resolve(), *folder.resolve().parents):
        require(
            not (each.name == SHARE and (each / PRIVACY_REPORT).exists()),
            f"{each}: may hold only what the privacy guarantee covers; work on a copy, and write elsewhere",
        )


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Lock `folder` and yield an empty scratch folder in it, which is removed afterwards."""
    require(folder.is_dir() or not folder.exists(), f"{folder}: the output folder is a file")
    refuse_shared(folder)
    folder.mkdir(parents=True, exist_ok=True)
    scratch = (folder / SCRATCH).absolute()
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FolderInUse(folder) from None
    try:
        for incoming in [*folder.glob(_INCOMING), *folder.glob(f"*/{_INCOMING}")]:
            _move_in(incoming)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        (scratch / _UNFINISHED).write_text(_command.get())
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        (folder / _UNFINISHED).unlink(missing_ok=True)
    finally:
        lock.release()


def _files_in(folder: Path) -> list[Path]:
    """The files at any depth, relative to the folder. No link is followed."""
    return [Path(parent, name).relative_to(folder) for parent, _, names in os.walk(folder) for name in names]


def _merge(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        if path.is_dir() and (target / path.name).is_dir():
            _merge(path, target / path.name)
        else:
            path.replace(target / path.name)
    flush(target)
    source.rmdir()


def _remove_empty_folders(folder: Path, up_to: Path) -> None:
    with suppress(OSError):
        while folder != up_to:
            if folder.exists():
                folder.rmdir()
            folder = folder.parent


def _move_in(incoming: Path) -> None:
    """Move committed files into place. It can be cut off anywhere, and done again."""
    target = incoming.parent
    for name in _files_in(incoming / _STALE):
        is_replaced = (incoming / name).is_file()  # the old file then stays until the new one takes its place
        if not is_replaced:
            (target / name).unlink(missing_ok=True)
            _remove_empty_folders((target / name).parent, target)
    if (incoming / _STALE).exists():
        shutil.rmtree(incoming / _STALE)
    _merge(incoming, target)


def settle(folder: Path) -> None:
    """Before reading: waits for files that are being moved in here, or moves them if their writer is dead."""
    own, *above = _upwards(folder)
    for each in (own, *(each for each in above if (each / SCRATCH).exists())):
        while (each / _INCOMING).is_dir():
            try:
                with suppress(Timeout, FileNotFoundError), ExitStack() as held:
                    if (each / SCRATCH).exists():
                        held.enter_context(FileLock(each / _LOCK, timeout=0.05))
                    _move_in(each / _INCOMING)
            except OSError as error:
                raise FedRobustError(f"{each}: its writing was cut off, and cannot be finished: {error}") from error


def _mark_stale(staged: Path, target: Path, owned: Sequence[Path]) -> None:
    """Mark the old files that are to go. In an owned folder, those that the user has added stay."""
    listing = target / _MADE
    made = set(read_versioned(listing, _MADE_VERSION)["files"]) if listing.exists() else None
    stale = set[Path]()
    new = set[Path]()
    for name in owned:
        new.update(name / file for file in _files_in(staged / name))
        if (target / name).is_dir() and not (target / name).is_symlink():
            present = (name / file for file in _files_in(target / name))
            stale.update(file for file in present if made is None or file.as_posix() in made)
        elif os.path.lexists(target / name):
            stale.add(name)
    for name in stale:
        (staged / _STALE / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / _STALE / name).touch()
    if new or made:
        remaining = (made or set()) - {file.as_posix() for file in stale}
        files = sorted(remaining | {file.as_posix() for file in new})
        write_json(staged / _MADE, {"format_version": _MADE_VERSION, "files": files})


def _flush_tree(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            flush(Path(parent, name))
        flush(Path(parent))


def publish(staged: Path, target: Path, owned: Iterable[str | Path] = ()) -> None:
    """Move finished files into `target`, durably. What was published at `owned` paths before goes; all else stays."""
    staged.mkdir(parents=True, exist_ok=True)
    _mark_stale(staged, target, list(map(Path, owned)))
    scratch = target.absolute() / SCRATCH
    if staged.absolute().is_relative_to(scratch):
        shutil.copyfile(scratch / _UNFINISHED, staged / _UNFINISHED)
    target.mkdir(parents=True, exist_ok=True)
    _flush_tree(staged)
    incoming = staged.rename(target / _INCOMING)
    flush(target)
    flush(target.absolute().parent)
    while incoming.is_dir():
        with suppress(FileNotFoundError):  # where no lock is held, a reader may be helping
            _move_in(incoming)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """For a few files that belong together, with no lock: yields a folder whose files then move into `folder`."""
    staged = folder / _STAGED
    settle(folder)
    shutil.rmtree(staged, ignore_errors=True)
    try:
        yield staged
        publish(staged, folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def flush_files(folder: Path) -> None:
    """Write to the disk what lies directly in the folder, which may have been copied there a moment ago."""
    for path in filter(Path.is_file, folder.iterdir()):
        flush(path)
