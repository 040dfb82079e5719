"""All that a plant's model is made from."""

from collections.abc import Callable, Iterable, Iterator

from pydantic import Field

from fedrobust.core.schema import Record
from fedrobust.core.stored import Stored
from fedrobust.data.images import Photo
from fedrobust.line.operating_point import Aim
from fedrobust.line.samples import Labelled

ModelId = str  # the start of the hash of a model's description, as the line's record has it
PhotoMap = Callable[[Photo], Photo]


class Label(Record):
    """What the plant has said of one image. It overrules the folder that the image lies in.

    Attributes:
        photo: The image, if the model is to learn from it. A good one is only learned once it has passed a gate.
        was_mistake: The line judged it wrongly.
    """

    sha256: str
    defective: bool
    photo: Photo | None = None
    was_mistake: bool = True

    @property
    def name(self) -> str:
        return f"{self.sha256} {'defective' if self.defective else 'good'}"

    def untaught(self) -> "Label":
        """The label that still overrules a folder, but gives the model nothing to learn."""
        return self.model_copy(update={"photo": None})


class SampleSet(Record):
    """Samples of the line, with their groups. `suspects` were given as good, and left out."""

    good: list[Photo] = Field(default_factory=list)
    defective: list[Photo] = Field(default_factory=list)
    suspects: int = 0

    @classmethod
    def of(cls, samples: Labelled) -> "SampleSet":
        return cls(good=list(samples.good), defective=list(samples.defective), suspects=len(samples.suspects))

    @property
    def photos(self) -> list[Photo]:
        return [*self.good, *self.defective]

    def mapped(self, change: PhotoMap) -> "SampleSet":
        return SampleSet(
            good=list(map(change, self.good)), defective=list(map(change, self.defective)), suspects=self.suspects
        )


class Inputs(Stored):
    """The inputs of `plant_model`. It starts from a `source` where the plant has one, and else from a stored model.

    Attributes:
        source: The name of a shared model together with the plant's photos.
        start: The stored model that stands in for those two.
        lesson_samples: The good samples by which a stored model sets up what it learns from labels.
        aim: What the threshold is to achieve on `aim_samples`. With none, it is the federation's.
        highest_threshold: The one that defective samples set at first. A model that learns their kinds scores them
            higher, and a threshold that followed them would pass every other kind.
        reference: The good images that drift is measured against, in place of those that the model was made from.
    """

    source: str = ""
    start: ModelId = ""
    labels: list[Label] = Field(default_factory=list)
    lesson_samples: SampleSet = SampleSet()
    aim: Aim | None = None
    aim_samples: SampleSet = SampleSet()
    highest_threshold: float | None = None
    reference: SampleSet = SampleSet()

    def learned(self, defective: bool) -> Iterator[Photo]:
        """The labelled photos to learn from."""
        return (label.photo for label in self.labels if label.photo and label.defective == defective)

    @property
    def label_photos(self) -> list[Photo]:
        return [label.photo for label in self.labels if label.photo]

    @property
    def choice_photos(self) -> list[Photo]:
        return [*self.aim_samples.photos, *self.reference.photos]

    def with_labels(self, labels: Iterable[Label]) -> "Inputs":
        """The inputs with these labels, each in place of any other on its image."""
        by_image = {label.sha256: label for label in (*self.labels, *labels)}
        return self.changed(labels=[by_image[sha256] for sha256 in sorted(by_image)])

    def mapped(self, change: PhotoMap) -> "Inputs":
        """The inputs with that change to each of their photos."""
        labels = [label.model_copy(update={"photo": label.photo and change(label.photo)}) for label in self.labels]
        return self.changed(
            labels=labels,
            lesson_samples=self.lesson_samples.mapped(change),
            aim_samples=self.aim_samples.mapped(change),
            reference=self.reference.mapped(change),
        )
