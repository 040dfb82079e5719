"""An output folder that one command owns at a time, and in which a kill loses nothing that was finished.

Files are made in a scratch folder, and one rename commits them all. Whoever comes next, to read or to write, finishes
moving them into place. A mark is committed with them and goes when the command ends, so the same command, started
again after a kill, may replace what it had written.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.hashing import digest

SHARE, PRIVACY_REPORT = "share", "privacy_report.json"  # the folder that a guarantee covers, and its mark
_SCRATCH, _LOCK = ".partial", ".lock"
_INCOMING = ".incoming"  # finished files on their way into place
_STALE = ".stale"  # within it: an empty file for each old one that is to go
_UNFINISHED = ".unfinished"
_LEVELS = 4  # from a site's model up to its run's folder

_command = ContextVar("command", default="")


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
    scratch = (folder / _SCRATCH).absolute()
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FedRobustError(f"{folder}: another run is writing to this folder") from None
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


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _merge(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        if path.is_dir() and (target / path.name).is_dir():
            _merge(path, target / path.name)
        else:
            path.replace(target / path.name)
    source.rmdir()


def _move_in(incoming: Path) -> None:
    """Can be cut off anywhere, and done again. An old file stays until the new one replaces it."""
    for marker in filter(Path.is_file, list((incoming / _STALE).rglob("*"))):
        name = marker.relative_to(incoming / _STALE)
        if not ((incoming / name).is_file() and (incoming.parent / name).is_file()):
            _remove(incoming.parent / name)
    _remove(incoming / _STALE)
    _merge(incoming, incoming.parent)


def settle(folder: Path) -> None:
    """Before reading: waits for files that are being moved in here, or moves them if their writer is dead."""
    own, *above = _upwards(folder)
    for each in (own, *(each for each in above if (each / _SCRATCH).exists())):
        while (each / _INCOMING).is_dir():
            try:
                with suppress(Timeout, FileNotFoundError), ExitStack() as held:
                    if (each / _SCRATCH).exists():
                        held.enter_context(FileLock(each / _LOCK, timeout=0.05))
                    _move_in(each / _INCOMING)
            except OSError as error:
                raise FedRobustError(f"{each}: its writing was cut off, and cannot be finished: {error}") from error


def publish(staged: Path, target: Path, owned: Iterable[str | Path] = ()) -> None:
    """Move finished files into `target`. Of what was there, `owned` paths go too, and all else stays."""
    for name in owned:
        (staged / _STALE / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / _STALE / name).touch()
    if staged.absolute().is_relative_to(scratch := target.absolute() / _SCRATCH):
        shutil.copyfile(scratch / _UNFINISHED, staged / _UNFINISHED)
    target.mkdir(parents=True, exist_ok=True)
    incoming = staged.rename(target / _INCOMING)
    while incoming.is_dir():
        with suppress(FileNotFoundError):  # where no lock is held, a reader may be helping
            _move_in(incoming)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """For a few files that belong together, with no lock: yields a folder whose files then move into `folder`."""
    staged = folder / ".staged"
    settle(folder)
    shutil.rmtree(staged, ignore_errors=True)
    try:
        yield staged
        publish(staged, folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
