"""What `recommended` sees: small specks, good parts under ordinary variation, and the time for a large frame.

docs/sight.md has the figures. Finished runs are kept in the output folder, so the command can be stopped and started
again. The features are shared with head.py where both are given the same folder.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path

import head
import numpy as np
import pandas as pd
from lessons import interval
from matplotlib.figure import Figure
from PIL import Image, ImageFilter

from fedrobust import load_model
from fedrobust.core.files import write_json
from fedrobust.core.progress import silently
from fedrobust.data.drawn_specks import Speck
from fedrobust.data.images import Photo, read_image
from fedrobust.data.variation import moved

FRAMES = {"1,000 pixels": 1_000_000, "5 megapixels": 5_000_000}
SIZES = (2, 4, 8, 16, 32)
PLAIN = 255
CONTRASTS = (32, 64, 96, 128, PLAIN)
SPECKS, PLAIN_SPECKS = 6, 40  # for each seed: of each size and contrast, and plain ones of 8 pixels
GOOD, UNSEEN, SENSOR_NOISE = 36, 20, 2
MOST_GOOD, MOST_DEFECTIVE = 50, 30
TIMING = """
import sys, time, numpy as np
from PIL import Image
from fedrobust import load_model
model, frame = load_model(sys.argv[1]), np.asarray(Image.open(sys.argv[2]))
model.predict(frame)
seconds = []
for _ in range(15):
    start = time.perf_counter()
    model.predict(frame).is_defective
    seconds.append(time.perf_counter() - start)
print(np.median(seconds))
"""


def with_noise(picture: Image.Image, deviation: float, rng: np.random.Generator) -> Image.Image:
    pixels = np.asarray(picture)
    noise = deviation * rng.standard_normal(pixels.shape, np.float32)
    return Image.fromarray(np.rint(pixels + noise).clip(0, 255).astype(np.uint8))


def moved_somewhere(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    angle = rng.uniform(0, 2 * np.pi)
    return Image.fromarray(moved(np.asarray(picture), 0.05 * np.cos(angle), 0.05 * np.sin(angle), "edge"))


CHANGES: dict[str, Callable[[Image.Image, np.random.Generator], Image.Image]] = {
    "none": lambda picture, _: picture,
    "25% darker": lambda picture, _: picture.point(lambda level: round(0.75 * level)),
    "25% lighter": lambda picture, _: picture.point(lambda level: min(255, round(1.25 * level))),
    "blurred by a pixel": lambda picture, _: picture.filter(ImageFilter.GaussianBlur(1)),
    "noise of 5 levels": lambda picture, rng: with_noise(picture, 5, rng),
    "moved by 5%": moved_somewhere,
}


def kept(name: str, measure: Callable[[], list[dict]]) -> list[dict]:
    path = ARGUMENTS.output_dir / "sight" / f"{name} {ARGUMENTS.part}.json"
    if not path.exists():
        with silently():
            write_json(path, {"rows": measure()})
    return json.loads(path.read_text())["rows"]


# Ordinary variation


def changed(photo: Photo, change: str) -> Photo:
    path = ARGUMENTS.output_dir / "changed" / change / f"{photo.sha256[:16]}.png"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        CHANGES[change](photo.read(), np.random.default_rng(int(photo.sha256[:8], 16))).save(path, compress_level=1)
    return Photo.checked(path)


def under_variation(data: str, seed: int) -> list[dict]:
    """At the measured sites of head.py, each with its own threshold."""
    assessment = head.assess(data, seed, head.Variant())[0]
    rows = []
    for site, change in product(assessment.sites, CHANGES):
        detector = assessment.installed[site.number]
        rejected = {}
        for is_defective, most in ((False, MOST_GOOD), (True, MOST_DEFECTIVE)):
            photos = sorted((s.photo for s in site.test if s.defective == is_defective), key=lambda p: p.sha256)[:most]
            copies = photos if change == "none" else [changed(photo, change) for photo in photos]
            rejected[is_defective] = np.mean(
                assessment.scoring.image_scores(detector.model, copies) > detector.threshold
            )
        rates = {"false alarms": rejected[False], "escapes": 1 - rejected[True]}
        rows.append({"set": data, "seed": seed, "change": change} | rates)
    return rows


def variation() -> None:
    sets = ARGUMENTS.sets or ("bottle", "commutator", "elpv")
    runs = product(sets, range(ARGUMENTS.seeds))
    rows = [row for run in runs for row in kept(f"variation {run}", lambda run=run: under_variation(*run))]
    by_seed = pd.DataFrame(rows).groupby(["set", "change", "seed"], sort=False).mean()
    by_seed["more escapes"] = by_seed.escapes.sub(by_seed.escapes.xs("none", level="change")).reorder_levels(
        by_seed.index.names
    )
    print(by_seed.groupby(["set", "change"], sort=False).agg(interval).to_string())


# Specks


def enlarged(path: Path, pixels: int) -> Path:
    """The photo at that many pixels. Enlarging smooths its noise away, so a sensor's is added."""
    target = ARGUMENTS.output_dir / "enlarged" / f"{path.parents[2].name}_{pixels}" / f"{path.stem}.jpg"
    if not target.exists():
        picture = read_image(path)
        factor = (pixels / (picture.width * picture.height)) ** 0.5
        picture = picture.resize([round(factor * side) for side in picture.size], Image.Resampling.BICUBIC)
        target.parent.mkdir(parents=True, exist_ok=True)
        with_noise(picture, SENSOR_NOISE, np.random.default_rng(list(path.name.encode()))).save(target, quality=95)
    return target


def trained(data: str, pixels: int, seed: int, source: Path | None = None) -> tuple[Path, list[Path]]:
    """The model of a plant with good photos alone, and some that it has not seen. `source` is another checkout."""
    paths = sorted((ARGUMENTS.data_root / data).glob("train/good/*"))
    chosen = [
        enlarged(paths[at], pixels) for at in np.random.default_rng(seed).permutation(len(paths))[: GOOD + UNSEEN]
    ]
    folder = ARGUMENTS.output_dir / "plants" / f"{data}_{pixels}_{seed}"
    (folder / "plant/OK").mkdir(parents=True, exist_ok=True)
    for path in chosen[:GOOD]:
        if not (folder / "plant/OK" / path.name).exists():
            (folder / "plant/OK" / path.name).hardlink_to(path)
    run = folder / ("baseline" if source else "run")
    if not (run / "summary.json").exists():
        settings = ["--set", f"seed={seed}", "data.test_share=0", "training.ray_workers=0"]
        command = ["simulate", "--config", "recommended", "--data_root", folder / "plant", "--output_dir", run]
        python(source, "-m", "fedrobust", *command, *settings)
    return run / "default/sites/plant", chosen[GOOD:]


def python(source: Path | None, *arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    variables = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    return subprocess.run(command, cwd=source, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout


def with_specks(data: str, frame: str, seed: int) -> list[dict]:
    """Specks are drawn on photos that pass without one, where they have detail, and plain ones also anywhere."""
    folder, unseen = trained(data, FRAMES[frame], seed)
    model = load_model(folder)
    pictures = [picture for picture in map(read_image, unseen) if not model.predict(picture).is_defective]
    specks = [Speck(8, 0), Speck(8, 0, places=1)] * PLAIN_SPECKS
    if data == "bottle":
        specks += [Speck(size, 0, contrast) for size, contrast in product(SIZES, CONTRASTS)] * SPECKS
    rows = []
    for number, speck in enumerate(specks):
        picture = pictures[number % len(pictures)]
        specked = replace(speck, seed=1000 * seed + number).drawn_on(picture)
        is_light = bool((np.asarray(specked) > np.asarray(picture)).any())
        found = {"shade": "light" if is_light else "dark", "caught": model.predict(specked).is_defective}
        where = "anywhere" if speck.places == 1 else "on detail"
        rows.append({"size": speck.diameter, "contrast": speck.contrast, "where": where} | found)
    common = {"set": data, "frame": frame, "seed": seed, "false alarms": 1 - len(pictures) / len(unseen)}
    return [common | row for row in rows]


def plot(found: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    frames = found.groupby("frame")
    panels = figure.subplots(1, len(frames), sharey=True, squeeze=False)[0]
    for axes, (frame, of_frame) in zip(panels, frames, strict=True):
        for (contrast, rows), marker in zip(of_frame.groupby("contrast"), "v^sDo", strict=True):
            caught = 100 * rows.groupby("size").caught.mean()
            label = "black or white" if contrast == PLAIN else f"{contrast} grey levels"
            axes.plot(caught.index, caught, marker=marker, label=label)
        axes.set(xscale="log", title=f"Bottles at {frame}", xlabel="speck, in pixels across", ylim=(-3, 103))
        axes.set_xticks(SIZES, map(str, SIZES))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("caught, %")
    figure.legend(*panels[0].get_legend_handles_labels(), title="contrast", loc="outside right center", reverse=True)
    figure.savefig(path, dpi=110)


def specks() -> None:
    sets = ARGUMENTS.sets or ("bottle", "juice_bottle", "commutator")
    cases = [(data, frame) for data, frame in product(sets, FRAMES) if data == "bottle" or frame == "1,000 pixels"]
    runs = [(*case, seed) for case in cases for seed in range(ARGUMENTS.seeds)]
    found = pd.DataFrame([row for run in runs for row in kept(f"specks {run}", lambda run=run: with_specks(*run))])
    plain = found[(found["size"] == 8) & (found.contrast == PLAIN)]
    print("plain specks of 8 pixels")
    print(plain.groupby(["set", "frame", "where", "shade"]).caught.agg(["mean", "count"]).round(3).to_string())
    print(found.groupby(["set", "frame"])["false alarms"].mean().round(3).to_string())
    if "bottle" in sets:
        bottles = found[(found.set == "bottle") & (found["where"] == "on detail")]
        print(bottles.pivot_table("caught", ["frame", "contrast"], "size").round(2).to_string())
        plot(bottles, ARGUMENTS.output_dir / "specks.png")


def speed() -> None:
    """Each version scores with the model that it has made from the same photos. They take turns."""
    sources = {"baseline": ARGUMENTS.baseline.absolute(), "this version": None}
    models = {name: trained("bottle", FRAMES["5 megapixels"], 0, source) for name, source in sources.items()}
    seconds = pd.DataFrame(
        {
            name: float(python(sources[name], "-c", TIMING, folder, unseen[0]))
            for name, (folder, unseen) in models.items()
        }
        for _ in range(3)
    ).median()
    print(f"{seconds.round(3).to_string()}\nratio {seconds['this version'] / seconds['baseline']:.2f}")


if __name__ == "__main__":
    tables = {"specks": specks, "variation": variation, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--data_root", type=Path, required=True, help="holds the sets other than ELPV")
    parser.add_argument("--output_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--baseline", type=Path, help="for speed: a checkout of the version to compare with")
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--part", choices=["final", "tuning"], default="final")
    parser.add_argument("--seeds", type=int, default=5)
    ARGUMENTS = head.ARGUMENTS = parser.parse_args()
    if "speed" in ARGUMENTS.tables and not ARGUMENTS.baseline:
        parser.error("speed needs --baseline")
    for table in ARGUMENTS.tables:
        tables[table]()
