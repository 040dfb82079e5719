"""PatchCore with WideResNet-50 beside anomalib's on the same images, to compare both with the paper's figures.

It needs the extra anomalib, and one category with masks. docs/results.md has the figures.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from anomalib.models import Patchcore

from fedrobust import load_model, run_simulation
from fedrobust.config.files import load_config
from fedrobust.data.images import Photo
from fedrobust.data.layout import Sample
from fedrobust.evaluation.metrics import auroc
from fedrobust.planning.assignment import make_plans
from fedrobust.scoring.prediction import Prediction
from fedrobust.study.anomalib_models import train

BACKBONE = "wide_resnet50_2.tv_in1k"
MARGIN = 16 / 256  # of each side, which the paper crops away
# Two other shipped configs, which crop nothing and keep a tenth of the patches.
OTHER_CONFIGS = ("patchcore_config", "fedavg_iid_config")


def within_the_crop(plane: np.ndarray) -> np.ndarray:
    top, left = (round(MARGIN * side) for side in plane.shape)
    return plane[top:-top, left:-left]


def pixel_auroc(maps: list[np.ndarray], masks: list[np.ndarray]) -> float:
    scores, marked = np.array(maps), np.array(masks)
    return auroc(scores[~marked], scores[marked])


def show(name: str, predict: Callable[[Photo], Prediction], test: list[Sample]) -> None:
    found = [predict(sample.photo) for sample in test]
    scores = np.array([each.score for each in found])
    defective = np.array([sample.defective for sample in test])
    maps = [each.anomaly_map for each in found]
    masks = [s.truth.union() if s.truth else np.zeros(m.shape, bool) for s, m in zip(test, maps, strict=True)]
    cropped = pixel_auroc(list(map(within_the_crop, maps)), list(map(within_the_crop, masks)))
    print(
        f"{name}: image AUROC {auroc(scores[~defective], scores[defective]):.4f}, pixel AUROC {cropped:.4f} within "
        f"the crop and {pixel_auroc(maps, masks):.4f} over the whole image",
        flush=True,
    )


def compare(data_root: Path, scratch: Path) -> None:
    settings = {"data.root": data_root, "model.backbone": BACKBONE, "output.measure_sight": False}
    (plan,) = make_plans(load_config("patchcore_paper", settings), scratch)
    (site,) = plan.sites

    def show_ours(config: str) -> None:
        run_simulation(config, output_dir=scratch / config, overrides=settings | {"training.ray_workers": 0})
        model = load_model(scratch / config / plan.category.name)
        show(config, lambda photo: model.predict(photo.path), site.test)

    show_ours("patchcore_paper")
    crop = Patchcore.configure_pre_processor((256, 256), (224, 224))
    params = {"backbone": BACKBONE, "coreset_sampling_ratio": 0.01, "pre_processor": crop}
    with tempfile.TemporaryDirectory() as folder:
        show("anomalib", train("Patchcore", params, 1, site.photos, 0, "cpu", Path(folder)), site.test)
    for config in OTHER_CONFIGS:
        show_ours(config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_root", type=Path, required=True, help="one category")
    with tempfile.TemporaryDirectory() as temporary:
        compare(parser.parse_args().data_root, Path(temporary))
