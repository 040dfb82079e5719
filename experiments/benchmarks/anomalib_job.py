"""anomalib's side of against_anomalib.py, run by the Python of anomalib's own environment.

It drives the PatchCore module directly, without Lightning's trainer or its pictures: anomalib at its fastest.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore


def fit(job: dict, out: Path) -> None:
    module = Patchcore("resnet18", coreset_sampling_ratio=job["ratio"], num_neighbors=1)
    model, transform, seconds = module.model, module.pre_processor.transform, {}

    def batches(paths: list[str]):
        for at in range(0, len(paths), 32):
            yield torch.stack([transform(read_image(path, as_tensor=True)) for path in paths[at : at + 32]])

    start = time.perf_counter()
    model.train()
    for batch in batches(job["bank"]):
        model(batch)
    seconds["embed"], start = time.perf_counter() - start, time.perf_counter()
    module.fit()
    seconds["coreset"], start = time.perf_counter() - start, time.perf_counter()
    model.eval()
    results = [model(batch) for batch in batches(job["held_out"] + job["test"])]
    seconds["score"] = time.perf_counter() - start
    skipped = len(job["held_out"])
    maps = torch.cat([result.anomaly_map for result in results])[skipped:, 0]
    scores = torch.cat([result.pred_score for result in results])[skipped:]
    np.savez(out / "anomalib.npz", maps=maps, scores=scores, bank=model.memory_bank)
    (out / "anomalib_fit.json").write_text(json.dumps(seconds))


def parts(job: dict, out: Path) -> None:
    """One image at a time with the model loaded, and AUPRO."""
    from anomalib.metrics.aupro import _AUPRO

    module = Patchcore("resnet18", num_neighbors=1).eval()
    module.model.memory_bank = torch.from_numpy(np.load(out / "anomalib.npz")["bank"])
    times = []
    for path in job["test"][:30]:
        start = time.perf_counter()
        module.model(module.pre_processor.transform(read_image(path, as_tensor=True))[None])
        times.append(time.perf_counter() - start)
    given = np.load(out / "metric.npz")
    maps, masks = torch.from_numpy(given["maps"]), torch.from_numpy(given["masks"])
    start, metric = time.perf_counter(), _AUPRO(fpr_limit=0.3)
    metric.update(maps, masks)
    value = float(metric.compute())
    found = {"one image": float(np.median(times)), "metric": time.perf_counter() - start, "aupro": value}
    (out / "anomalib_parts.json").write_text(json.dumps(found))


def openvino(job: dict, out: Path) -> None:
    """One image at a time through anomalib's own export and inferencer, as they come and then in float32."""
    from anomalib.deploy import OpenVINOInferencer

    module = Patchcore("resnet18", num_neighbors=1, post_processor=False).eval()
    module.model.memory_bank = torch.from_numpy(np.load(out / "anomalib.npz")["bank"])
    path, found = module.to_openvino(out), {}
    for name, config in (("default", {}), ("float32", {"INFERENCE_PRECISION_HINT": "f32"})):
        inferencer, times = OpenVINOInferencer(path, device="CPU", config=config), []
        for image in job["test"][:30]:
            start = time.perf_counter()
            inferencer.predict(image)
            times.append(time.perf_counter() - start)
        found[name] = float(np.median(times))
    (out / "anomalib_openvino.json").write_text(json.dumps(found))


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    torch.manual_seed(0)
    with torch.no_grad():
        {"fit": fit, "parts": parts, "openvino": openvino}[sys.argv[1]](
            json.loads((folder / "job.json").read_text()), folder
        )
