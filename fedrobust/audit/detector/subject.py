"""A detector as the subject of an audit."""

from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fedrobust.audit.ball import Ball
from fedrobust.audit.settings import AuditConfig
from fedrobust.audit.subject import Decisions, Examples, Images, Rule, Subject, as_images, as_tensor
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.data.images import as_picture
from fedrobust.detector.detector import Detector
from fedrobust.detector.graph import DetectorGraph
from fedrobust.evaluation.metrics import auroc
from fedrobust.evaluation.spro import PixelScores
from fedrobust.scoring.prediction import Prediction

_SHARPNESS = 30  # of the soft maximum, for scores in units of the threshold
_FPR_LIMIT = 0.3
_BYTES_REMEMBERED = 2**29


class DetectorSubject(Subject):
    batch_size = 1  # its images may differ in size
    _patches: ClassVar[dict[str, np.ndarray]] = {}  # of the latest images: models with one backbone share them

    def __init__(self, name: str, model: Detector, config: AuditConfig, references: Images = ()) -> None:
        super().__init__(name, config, model.embedder.device)
        require(
            model.threshold and model.threshold > 0, f"{name}: has no threshold; set one with 'fedrobust calibrate'"
        )
        require(not config.defence.modules, "defence.modules: is for classifiers; a detector takes defence.preprocess")
        self.model = model
        self.threshold = model.threshold or 0
        self.references = references
        self.may_be_random = self.defended
        self._graph = lru_cache(2)(lambda height, width: DetectorGraph(model, (width, height)))

    def _forward(self, x: Tensor) -> Tensor:
        return self._graph(*x.shape[2:])(x)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """A soft maximum: the true one's gradient reaches only one spot, and a defect has many."""
        return (1 - 2 * labels) * (outputs * (_SHARPNESS / self.threshold)).logsumexp((1, 2)) / _SHARPNESS

    def wrong(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs.amax((1, 2)) > self.threshold) != labels.bool()

    def explained(self, x: Tensor, label: int) -> Tensor:
        with self._graph(*x.shape[2:]).without_rounding():
            return self.outputs(x).amax((1, 2))

    def layer(self, x: Tensor) -> nn.Module:
        return self._graph(*x.shape[2:]).features

    def feasible(self, clean: Tensor, x: Tensor, ball: Ball) -> Tensor:
        return ball.in_whole_levels(clean, x)

    def close_calls(self, decisions: Decisions) -> int:
        return int((np.abs(decisions.values / self.threshold - 1) < 0.1).sum())

    def aims(self, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {"hide a defect": labels == 1, "raise a false alarm": labels == 0}

    def _predict(self, picture: Image.Image) -> Prediction:
        """The two halves of `Detector.predict`."""
        model = self.model
        known = self._patches
        view = model.view(picture)
        key = digest(np.asarray(view.picture), model.features, model.model.speck_steps)
        if key not in known:
            (known[key],) = model.patches([view.picture])
            while len(known) > 1 and sum(rows.nbytes for rows in known.values()) > _BYTES_REMEMBERED:
                del known[next(iter(known))]
        return model.from_patches(known[key], picture.size, view.pose, view.error)

    def decide(self, images: Images, vote: bool = False) -> Decisions:
        found = []
        count = self.draws if vote else 1
        for image in images:
            with torch.no_grad():
                draws = [self.preprocessed(as_tensor([image], self.device)).clamp(0, 1) for _ in range(count)]
            predictions = [self._predict(as_picture(as_images(x)[0])) for x in draws]
            found.append(sorted(predictions, key=lambda p: p.score)[count // 2])
        labels = np.array([int(bool(p.is_defective)) for p in found])
        scores = np.array([p.score for p in found])
        return Decisions(labels, scores, [p.anomaly_map for p in found])

    def figures(self, decisions: Decisions, examples: Examples) -> dict[str, float | None]:
        defective = examples.labels == 1
        pixels = PixelScores([_FPR_LIMIT])
        for scores, label, truth in zip(decisions.maps, defective, examples.truths, strict=True):
            if any(examples.truths) and (truth or not label):
                pixels.add(scores, "all", truth)
        return {
            "image_auroc": auroc(decisions.values[~defective], decisions.values[defective]),
            f"auc_spro_{_FPR_LIMIT}": pixels.finish().overall.areas()[str(_FPR_LIMIT)],
            "false_alarm_rate": float(decisions.labels[~defective].mean()),
            "escape_rate": float(1 - decisions.labels[defective].mean()),
        }

    def rules(self, clean: Decisions, labels: np.ndarray) -> dict[str, Rule]:
        return {"score": handled_by_detector}

    def describe(self, decisions: Decisions) -> tuple[str, str]:
        return ("good", "defective")[
            decisions.labels[0]
        ], f"score {decisions.values[0]:.3g}, threshold {self.threshold:.3g}"


def handled_by_detector(decisions: Decisions, labels: np.ndarray | None) -> float:
    """Good parts pass and all else is rejected. Good and defective parts weigh equally."""
    if labels is None:
        return float(decisions.labels.mean())
    return float(np.mean([(decisions.labels[labels == label] == label).mean() for label in (0, 1)]))
