"""The model in a folder, loaded again whenever the folder gets a new one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.core.parallel import repeating
from fedrobust.core.progress import log
from fedrobust.detector.detector import Detector
from fedrobust.detector.storage import FILES, MODEL_FILE, model_version

_SECONDS_BETWEEN_LOOKS = 1.0
NO_THRESHOLD = "the model has no threshold; set one with 'fedrobust calibrate'"


@dataclass(frozen=True)
class Loaded:
    detector: Detector
    version: str


class LiveModel:
    """The model that a line judges with. `open_model` loads the folder's, and scores a trial image with it."""

    def __init__(self, folder: Path, open_model: Callable[[], Detector]) -> None:
        self._folder = folder
        self._open = open_model
        self._archive: Path | None = None
        self._tried = self._stamps()
        self.refused = ""
        self.current = self._load()
        if self.current.detector.threshold is None:
            log.warning("%s: every frame will be an error: %s", folder, NO_THRESHOLD)

    def keep_copies_in(self, archive: Path) -> None:
        """From now on, no model judges a part before it is in `archive`, in a folder that is named after its id."""
        self._archive = archive
        self._keep(self.current)

    def _keep(self, loaded: Loaded) -> None:
        if self._archive and not (self._archive / loaded.version / MODEL_FILE).exists():
            loaded.detector.save(self._archive / loaded.version)

    def version_in_folder(self) -> str:
        """It is ahead of the model in use for a moment after each change."""
        return model_version(self._folder) if (self._folder / MODEL_FILE).is_file() else ""

    def _stamps(self) -> list[tuple[int, ...]]:
        found = list[tuple[int, ...]]()
        for name in (*FILES, "."):
            try:
                status = (self._folder / name).stat()
                found.append((status.st_ino, status.st_size, status.st_ctime_ns))
            except OSError:
                found.append(())
        return found

    def _load(self) -> Loaded:
        version = self.version_in_folder()
        detector = self._open()
        require(version == model_version(self._folder), f"{self._folder}: changed while it was being read")
        if not detector.reference:
            log.warning(
                "%s: has no reference, so neither drift nor the frames' size is checked; "
                "'fedrobust calibrate --keep_threshold' adds one",
                self._folder,
            )
        return Loaded(detector, version)

    def refresh(self) -> None:
        """Take up the folder's model if it has changed. A broken one is named once, and the old one stays."""
        stamps = self._stamps()
        if stamps == self._tried:
            return
        self._tried = stamps
        before = self.current.version
        try:
            same = stamps[0] and model_version(self._folder) == before
            loaded = self.current if same else self._load()
            require(same or loaded.detector.threshold is not None, f"{self._folder}: {NO_THRESHOLD}")
            self._keep(loaded)
        except Exception as error:  # a kind of model may be another package's code
            if str(error) != self.refused:
                log.warning("model %s stays, as the new one is not taken up: %s", before, error)
            self.refused = str(error)
            return
        self.current = loaded
        self.refused = ""
        if not same:
            log.info("model %s has replaced %s", loaded.version, before)

    def followed(self) -> AbstractContextManager[None]:
        """Frames go on being scored by the old model while another thread loads the new."""
        return repeating(self.refresh, _SECONDS_BETWEEN_LOOKS, "model")
