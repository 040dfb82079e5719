"""The solar cells of ELPV, from its authors' package `elpv-dataset`, as plants or as one category."""

import importlib.util
import shutil
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from fedrobust.core.errors import require
from fedrobust.data.benchmarks import Split
from fedrobust.data.truth import GOOD

NAME = "elpv"
CREDIT = (
    "ELPV is by Buerhop-Lutz, Deitsch and others (EU PVSEC 2018; Solar Energy 185, 2019; Machine Vision and "
    "Applications 32, 2021). Its images are licensed CC BY-NC-SA 4.0, which allows no commercial use."
)
GROUP_PATTERN = r"module\d+"
_CELLS_IN_A_MODULE = 60
_LABELS = {0.0: "OK", 1.0: "NG"}  # cells of the two grades between are left out


@dataclass(frozen=True)
class Cell:
    path: Path
    label: str
    wafer: str
    module: int

    @property
    def tuning(self) -> bool:
        """Settings were chosen on these cells, so reported figures leave them out."""
        return int(self.path.stem.removeprefix("cell")) % 3 == 0


def cells() -> list[Cell]:
    """The set does not say which of its 44 modules a cell is from, so runs of one wafer type are cut into about 60."""
    package = importlib.util.find_spec("elpv_dataset")
    require(package, 'the ELPV images are not installed; run pip install ".[elpv]", or pip install elpv-dataset')
    assert package and package.origin
    folder = Path(package.origin).parent / "data"
    found = []
    module = 0
    rows = [line.split() for line in (folder / "labels.csv").read_text("utf-8").splitlines()]
    for wafer, same in groupby(rows, lambda row: row[2]):
        run = list(same)
        for part in np.array_split(np.array(run), max(1, round(len(run) / _CELLS_IN_A_MODULE))):
            module += 1
            found += [Cell(folder / p, _LABELS[float(g)], wafer, module) for p, g, _ in part if float(g) in _LABELS]
    return found


def as_category() -> Split:
    """Without the tuning cells. The good cells of every third module are for the test, as are all defective ones."""
    found = [cell for cell in cells() if not cell.tuning]
    train = [cell.path for cell in found if cell.label == "OK" and cell.module % 3]
    trained = set(train)
    tested = [cell for cell in found if cell.path not in trained]
    return Split(
        train,
        [(cell.path, GOOD if cell.label == "OK" else "defective", None) for cell in tested],
        groups={cell.path: f"module{cell.module}" for cell in found},
    )


def deal(found: list[Cell], plants: int, seed: int) -> dict[str, list[Cell]]:
    """Half of the plants get mono cells and half poly. Whole modules are dealt, those with most good cells first."""
    rng = np.random.default_rng(seed)
    dealt = dict[str, list[Cell]]()
    for wafer in ("mono", "poly"):
        modules = [list(same) for _, same in groupby((c for c in found if c.wafer == wafer), lambda cell: cell.module)]
        modules.sort(key=lambda module: -sum(cell.label == "OK" for cell in module))
        names = [f"{wafer}{n + 1}" for n in range(plants // 2)]
        for at in range(0, len(modules), len(names)):
            for name, module in zip(rng.permutation(names).tolist(), modules[at : at + len(names)], strict=False):
                dealt.setdefault(name, []).extend(module)
    return dict(sorted(dealt.items()))


def write_plants(folder: Path, dealt: dict[str, list[Cell]]) -> None:
    for plant, found in dealt.items():
        for cell in found:
            target = folder / plant / cell.label / f"module{cell.module:02}_{cell.path.name}"
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(cell.path, target)
    (folder / "LICENCE.txt").write_text(CREDIT + "\n", "utf-8")
