"""fedrobust beside anomalib and beside the floor: the same images, backbone, size and cores, in one run.

python -m venv ANOMALIB && ANOMALIB/bin/pip install anomalib openvino onnxscript
ANOMALIB/bin/pip uninstall -y openvino-telemetry  # or OpenVINO's converter sends usage statistics
python experiments/benchmarks/against_anomalib.py --data_root DATA/bottle --anomalib ANOMALIB/bin/python [--ratio 0.1]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from measuring import measure, seconds, show, simulate, use_cores

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data_root", required=True, help="one category")
parser.add_argument("--anomalib", help="the Python of anomalib's environment; without it, only the floor")
parser.add_argument("--ratio", type=float, default=0.01, help="of the coreset")
parser.add_argument(
    "--estimate", type=float, help="a larger ratio, at which only fedrobust runs and anomalib is scaled"
)
parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
ARGUMENTS = parser.parse_args()
use_cores(ARGUMENTS.cores)  # before any library counts them

import numpy as np  # noqa: E402
import torch  # noqa: E402
from huggingface_hub import constants  # noqa: E402
from PIL import Image  # noqa: E402

from fedrobust import load_model  # noqa: E402
from fedrobust.bank.build import build_bank  # noqa: E402
from fedrobust.bank.coreset import PROJECTION_DIM  # noqa: E402
from fedrobust.config.files import load_config  # noqa: E402
from fedrobust.evaluation import evaluate_maps  # noqa: E402
from fedrobust.evaluation.metrics import auroc  # noqa: E402
from fedrobust.features.cache import ArrayCache  # noqa: E402
from fedrobust.features.store import FeatureStore  # noqa: E402
from fedrobust.planning.assignment import make_plan  # noqa: E402
from fedrobust.planning.plan import SitePlan  # noqa: E402
from fedrobust.planning.sources import load_categories  # noqa: E402

SETTINGS = {"data.root": ARGUMENTS.data_root, "model.backbone": "resnet18", "preprocessing.size": [256, 256]}


def ours(out: Path, ratio: float, workers: int = 0, precision: str = "float16") -> dict[str, float]:
    """The whole command, which also sets a threshold, computes every metric, and writes the model and a picture."""
    settings = SETTINGS | {"model.coreset_ratio": ratio, "training.ray_workers": workers, "output.save_uploads": False}
    return simulate("patchcore_config", settings | {"model.precision": precision}, out)


def anomalib(step: str, folder: Path) -> dict[str, float]:
    os.environ["HF_HUB_OFFLINE"] = "1"  # the weights are cached by now
    os.environ["CI"] = "true"  # OpenVINO's converter sends usage statistics otherwise
    found = measure([ARGUMENTS.anomalib, Path(__file__).with_name("anomalib_job.py"), step, folder])
    return found | json.loads((folder / f"anomalib_{step}.json").read_text())


def floor(store: FeatureStore, site: SitePlan, ratio: float) -> float:
    """The backbone for each image, and the products of projection, coreset and search at this machine's best rate."""
    image = torch.rand(1, 3, 256, 256).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        forward = seconds(lambda: store.embedder.network.body(image), 15)
    square = np.ones((1536, 1536), np.float32)
    rate = 2 * 1536**3 / seconds(lambda: square @ square, 7)
    (height, width, dim), scored = store.shape, len(site.held_out) + len(site.test)
    rows = len(site.photos) * height * width
    products = rows * PROJECTION_DIM * (dim + ratio * rows) + scored * height * width * ratio * rows * dim
    print(f"floor at {ratio:.0%}: {1000 * forward:.0f} ms an image, {rate / 1e9:.0f} GFLOP/s")
    return forward * (len(site.photos) + scored) + 2 * products / rate


def compare(folder: Path, ratio: float) -> None:
    config = load_config("patchcore_config", SETTINGS)
    plan = make_plan(config, load_categories(config, folder)[0])
    (site,), store = plan.sites, plan.open_store(ArrayCache(folder / "cache"))
    lists = {"bank": site.photos, "held_out": site.held_out, "test": site.test_photos}
    job = {name: [str(photo.path) for photo in photos] for name, photos in lists.items()}
    (folder / "job.json").write_text(json.dumps(job | {"ratio": ratio}))

    # On a CPU, float16 is float32 in ONNX Runtime. The first such run on a machine also converts the backbone.
    os.environ["XDG_CACHE_HOME"], os.environ["HF_HUB_CACHE"] = str(folder / "converted"), constants.HF_HUB_CACHE
    kinds = {"in torch": {"precision": "float32"}, "converting": {}, "in ONNX Runtime": {}, "on Ray": {"workers": 1}}
    runs = {name: show(f"fedrobust {name}", ours(folder / name, ratio, **options)) for name, options in kinds.items()}
    least = floor(store, site, ratio)

    def against(other: str, took: float) -> None:
        print(f"{other}: {took:.1f} s; " + ", ".join(f"{took / r['seconds']:.2f}x ours {n}" for n, r in runs.items()))

    against("floor", least)
    if not ARGUMENTS.anomalib:
        return
    theirs = anomalib("fit", folder)
    saved, defective = np.load(folder / "anomalib.npz"), np.array([sample.defective for sample in site.test])
    maps = np.array(
        [Image.fromarray(m).resize(site.test[0].photo.size, Image.Resampling.BILINEAR) for m in saved["maps"]]
    )
    masks = np.array([sample.truth.union() if sample.truth else np.zeros(maps.shape[1:], bool) for sample in site.test])
    np.savez(folder / "metric.npz", maps=maps, masks=masks)
    theirs["spro"] = evaluate_maps(maps, masks)["localization"]["auc_spro"]["0.3"]
    theirs["auroc"], parts = auroc(saved["scores"][~defective], saved["scores"][defective]), anomalib("parts", folder)
    show("anomalib", theirs)
    against("anomalib", theirs["seconds"])

    patches, model = list(store.patches(site.photos, keep=False)), load_model(folder / "in torch" / plan.category.name)
    count, paths = model.shared.bank_rows, iter(job["test"])
    stages = {
        "coreset": (seconds(lambda: build_bank(patches, patches.__getitem__, count, 0)), theirs["coreset"]),
        "one image": (seconds(lambda: model.predict(next(paths)), 30), parts["one image"]),
        "metric": (seconds(lambda: evaluate_maps(maps, masks)), parts["metric"]),
    }
    model.save(folder / "bundle", bundle=True)
    bundle, again, exported = load_model(folder / "bundle"), iter(job["test"]), anomalib("openvino", folder)
    bundled = seconds(lambda: bundle.predict(next(again)), 30)
    stages |= {
        f"one image, bundle and OpenVINO in {name}": (bundled, exported[name]) for name in ("default", "float32")
    }
    for name, (fast, slow) in stages.items():
        print(f"{name}: fedrobust {fast:.3f} s, anomalib {slow:.3f} s, {slow / fast:.1f}x")
    print(f"on the same maps: AUC-sPRO {theirs['spro']:.5f}, anomalib's AUPRO {parts['aupro']:.5f}")
    if larger := ARGUMENTS.estimate:
        # Each of its picks is one pass over the same rows. Its slower search is left out, so this is a lower bound.
        scaled = theirs["seconds"] + theirs["coreset"] * (larger / ratio - 1)
        took, least = (
            show(f"fedrobust at {larger:.0%}", ours(folder / "larger", larger))["seconds"],
            floor(store, site, larger),
        )
        print(f"anomalib ESTIMATED {scaled:.0f} s, {scaled / took:.0f}x; floor {took / least:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), ARGUMENTS.ratio)
