"""A model as one ONNX file, which is checked with onnxruntime before it is kept."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fedrobust.compat import offline, onnx_runtime
from fedrobust.core import __version__
from fedrobust.core.errors import require
from fedrobust.core.files import atomic
from fedrobust.detector.detector import Detector
from fedrobust.detector.graph import DetectorGraph
from fedrobust.features.spec import Size

TOLERANCE = 1e-3
_MOST_BYTES = 1.5e9  # one ONNX file holds 2 GB


class _OneFrame(nn.Module):
    def __init__(self, graph: DetectorGraph, threshold: float | None) -> None:
        super().__init__()
        self.detector, self.threshold = graph, threshold

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        anomaly_map = self.detector(image.permute(2, 0, 1)[None] / 255)[0]
        score = anomaly_map.amax((0, 1))
        return (score, anomaly_map) if self.threshold is None else (score, anomaly_map, score > self.threshold)


def export_onnx(model: Detector, path: Path, frame_size: Size, trials: list[Image.Image]) -> float:
    """Returns the largest relative difference in score, over `trials` and a generated image."""
    size = sum(array.nbytes for array in model.model.dump().values())
    require(size < _MOST_BYTES, "the model is too large for one ONNX file")
    model = replace(model, device="cpu")
    blotches = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8))
    frames = [np.array(image.resize(frame_size, Image.Resampling.BICUBIC)) for image in (blotches, *trials)]
    expected = np.array([prediction.score for prediction in model.predict_batch(frames)])
    graph = DetectorGraph(model.embedder.network, model.features, model.model, frame_size, model.ignore)
    offline.switch_off()
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _OneFrame(graph, model.threshold).eval(),
            (torch.from_numpy(frames[0]),),
            input_names=["image"],
            output_names=["score", "anomaly_map", "is_defective"][: 2 + (model.threshold is not None)],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    facts = {"format_version": 1, "fedrobust": __version__, "category": model.category, "threshold": model.threshold}
    program.model.metadata_props.update({key: str(value) for key, value in facts.items()})
    content = program.model_proto.SerializeToString()
    session = onnx_runtime.session(content)
    found = np.array([session.run(["score"], {"image": frame})[0] for frame in frames])
    # An image that is in the bank scores next to nothing, where a relative difference means nothing.
    worst = float((np.abs(found - expected) / expected.clip(0.1 * (model.threshold or expected[0]))).max())
    require(worst <= TOLERANCE, f"onnxruntime's scores differ from ours by {worst:.1e}, so {path} was not written")
    with atomic(path) as file:
        file.write(content)
    return worst
