"""A model as a finished detector."""

from fedrobust.config.keys import Config
from fedrobust.detector.detector import Detector
from fedrobust.features.spec import FeatureSpec
from fedrobust.updates.messages import Published


def as_detector(
    published: Published, category: str, features: FeatureSpec, config: Config, notes: list[str]
) -> Detector:
    """The detector that scores with that model and threshold. It knows nothing of any site's photos."""
    detector = Detector(
        category,
        features,
        published.model,
        threshold=None,
        kind=config.detector,
        private=bool(config.privacy),
        weights=config.model.weights,
        notes=notes,
        group_pattern=config.data.groups_of(category),
        use_faiss=config.model.use_faiss,
        mm_per_pixel=None if config.data.mm_per_pixel_by_site else config.data.mm_per_pixel,
    )
    return detector.with_threshold(published.threshold)
