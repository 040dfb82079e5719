"""A model as one ONNX file, which is checked with onnxruntime before it is kept."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fedrobust.compat import onnx_runtime
from fedrobust.core.errors import require
from fedrobust.core.files import atomic
from fedrobust.core.parallel import threads
from fedrobust.detector.detector import Detector
from fedrobust.detector.graph import DetectorGraph
from fedrobust.features.conversion import to_onnx
from fedrobust.features.spec import Size

TOLERANCE = 1e-3
# In int8, or where a part is cut out, a sum in another order can round the other way, and later layers magnify that.
_ROUNDING_TOLERANCE = 0.1
_MOST_BYTES = 1.5e9  # one ONNX file holds 2 GB


class _Frames(nn.Module):
    def __init__(self, graph: DetectorGraph, threshold: float | None, batch: bool) -> None:
        super().__init__()
        self.detector = graph
        self.threshold = threshold
        self.batch = batch

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        maps, has_part = self.detector.inspect((image if self.batch else image[None]).permute(0, 3, 1, 2) / 255)
        score = maps.amax((1, 2))
        outputs = [score, maps]
        if self.threshold is not None:
            passes = score <= self.threshold  # which a NaN does not
            outputs.append(~passes if has_part is None else ~(passes & has_part))
        if has_part is not None:
            outputs.append(has_part)
        return tuple(outputs if self.batch else (output[0] for output in outputs))


def _generated_frame(model: Detector, frame_size: Size) -> Image.Image:
    """Blotches of colour, with the model's part upon them if it follows one."""
    blotches = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8))
    frame = blotches.resize(frame_size, Image.Resampling.BICUBIC)
    if model.template is not None:
        part = Image.fromarray(model.template).rotate(5, Image.Resampling.BICUBIC)
        frame.paste(part, ((frame.width - part.width) // 2, (frame.height - part.height) // 2))
    return frame


def export_onnx(model: Detector, path: Path, frame_size: Size, trials: list[Image.Image], batch: bool = False) -> float:
    """Returns the largest relative difference in score, over `trials` and a generated image."""
    size = sum(array.nbytes for array in model.model.dump().values())
    require(size < _MOST_BYTES, "the model is too large for one ONNX file")
    model = replace(model, device="cpu").on_this_machine()
    frames = [np.array(image.resize(frame_size, Image.Resampling.BICUBIC)) for image in trials]
    frames.insert(0, np.array(_generated_frame(model, frame_size)))
    expected = np.array([prediction.score for prediction in model.predict_batch(frames)])
    graph = DetectorGraph(model, frame_size)
    names = ["image", "score", "anomaly_map", "is_defective"][: 3 + (model.threshold is not None)]
    names += ["has_part"] if model.part_finder else []
    example = torch.from_numpy(np.stack([frames[0]] * 2) if batch else frames[0])
    facts = {"category": model.category, "threshold": model.threshold, "precision": model.features.precision}
    content = to_onnx(_Frames(graph, model.threshold, batch), example, names, facts, batch)
    session = onnx_runtime.session(content, threads())
    inputs = [np.stack(frames[at : at + 3]) for at in range(0, len(frames), 3)] if batch else frames
    found = np.hstack([session.run(["score"], {"image": each})[0] for each in inputs])
    # An image that is in the bank scores next to nothing, where a relative difference means nothing.
    worst = float((np.abs(found - expected) / expected.clip(0.1 * (model.threshold or expected[0]))).max())
    allowed = _ROUNDING_TOLERANCE if model.features.precision == "int8" or model.part_finder else TOLERANCE
    require(worst <= allowed, f"onnxruntime's scores differ from ours by {worst:.1e}, so {path} was not written")
    with atomic(path, durable=True) as file:
        file.write(content)
    return worst
