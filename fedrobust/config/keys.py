"""Every config key, with its default and its limits. docs/configuration.md explains them."""

import math
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fedrobust.core import plugins
from fedrobust.core.errors import require, unknown
from fedrobust.core.limits import MAX_BANK_ROWS, MAX_INPUT_SIDE, MAX_ROUND_SECONDS, MAX_SITES
from fedrobust.core.schema import Record
from fedrobust.data.synthetic import MAX_VARIANTS
from fedrobust.fairness import FairnessConfig
from fedrobust.features.spec import DINO, DINO_BLOCKS, LEAST_SIDE, Precision
from fedrobust.methods import Method, Settings, registry
from fedrobust.models.base import Shape
from fedrobust.privacy.guarantee import PrivacyGuarantee
from fedrobust.privacy.ledger import Ledger
from fedrobust.robustness.attacks import Knowledge
from fedrobust.robustness.defences import Rule, RuleInputs, find_defence

LESSONS = "lessons"  # the method that the key `model.lessons_only` belongs to
HEAD = "head"
ON_LESSONS = (HEAD, "private_lesson")  # build on it, and never share more than that key allows
STORED = "stored"  # the validation context of a config that is only read back: its plug-ins are not imported
AGREED = "agreed"  # and that of terms which a federation has stored


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float | Path) else value


ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
LISTED = BeforeValidator(_listed)
Names = Annotated[list[str], LISTED]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]
Side = Annotated[int, Field(ge=LEAST_SIDE, le=MAX_INPUT_SIDE)]
Tiles = Annotated[int, Field(ge=1, le=32)]
BankRows = Annotated[int, Field(ge=1, le=MAX_BANK_ROWS)]
Scalar = Annotated[int | float | bool | str | None, Field(union_mode="left_to_right")]
Params = dict[str, Scalar | list[Scalar]]


class Synthetic(Record):
    train_images: int = Field(default=100, ge=1, le=100_000)
    test_images: int = Field(default=24, ge=1, le=10_000)
    variants: int = Field(default=1, ge=1, le=MAX_VARIANTS)
    sites_per_variant: Count | None = None


class Data(Record):
    root: UserPath | None = None
    manifest: UserPath | None = None
    categories: Names = Field(default_factory=list)
    good_labels: Names = Field(default=["OK", "good", "pass", "normal"], min_length=1)
    defect_labels: Names = ["NG", "NOK", "bad", "fail", "defect", "defective"]  # noqa: RUF012 (pydantic copies it)
    group_pattern: re.Pattern[str] | None = None
    group_pattern_by_category: dict[str, re.Pattern[str]] = Field(default_factory=dict)
    split_groups_of: Names = Field(default_factory=list)
    check_labels: bool = True
    confirmed_good: Annotated[list[UserPath], LISTED] = Field(default_factory=list)
    test_share: float = Field(default=0.25, ge=0, le=0.9)
    ignore_masks: dict[str, UserPath] = Field(default_factory=dict)
    templates: dict[str, UserPath] = Field(default_factory=dict)
    mm_per_pixel: PositiveFloat | None = None
    mm_per_pixel_by_site: dict[str, PositiveFloat] = Field(default_factory=dict)
    smallest_defect_px: float | None = Field(default=None, ge=1)
    smallest_defect_mm: PositiveFloat | None = None
    test_part: Annotated[Literal["all", "tuning", "final"], ANY_CASE] = "all"
    defects_per_site: Natural | None = None
    teaching_folders: Names = Field(default_factory=list)
    test_taught_groups: bool = True
    synthetic: Synthetic = Synthetic()

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        require(not (self.root and self.manifest), "give data.root (--data_root) or data.manifest, not both")
        require(
            self.defects_per_site or not self.teaching_folders,
            "teaching_folders says where defects_per_site draws from, and that is not set",
        )
        both = {name.casefold() for name in self.good_labels} & {name.casefold() for name in self.defect_labels}
        require(not both, f"{min(both, default='')!r} is in good_labels and in defect_labels")
        require(
            not (self.smallest_defect_px and self.smallest_defect_mm),
            "give smallest_defect_px or smallest_defect_mm, not both",
        )
        return self

    def groups_of(self, category: str) -> re.Pattern[str] | None:
        """The pattern that finds the group of that category's photos."""
        return self.group_pattern_by_category.get(category, self.group_pattern)

    def at_site(self, name: str) -> Self:
        """The settings with that site's scale alone, and with the smallest defect in its pixels."""
        scale = self.mm_per_pixel_by_site.get(name, self.mm_per_pixel)
        pixels = self.smallest_defect_px
        if self.smallest_defect_mm:
            require(scale, f"data.smallest_defect_mm: needs data.mm_per_pixel, and site {name} has none")
            assert scale
            pixels = round(self.smallest_defect_mm / scale, 6)
            require(pixels >= 1, f"data.smallest_defect_mm: is less than a pixel of site {name}, which is {scale:g} mm")
        own = {"mm_per_pixel": scale, "smallest_defect_px": pixels}
        return self.model_copy(update=own | {"mm_per_pixel_by_site": {}, "smallest_defect_mm": None})


class Federated(Record):
    num_clients: int = Field(default=5, ge=1, le=MAX_SITES)
    partitioning: Annotated[Literal["iid", "category", "quantity", "appearance", "folders"], ANY_CASE] = "iid"
    num_rounds: int = Field(default=1, ge=1, le=1000)
    sample_share: Share = 1.0
    client_assignments: dict[Natural, Names] = Field(
        default_factory=lambda: {
            0: ["engine_wiring"],
            1: ["underbody_pipes", "underbody_screw"],
            2: ["tank_screw", "pipe_staple"],
            3: ["pipe_clip"],
            4: ["all"],
        }
    )
    qc_sample_ratio: Share = 0.1
    dirichlet_alpha: PositiveFloat = 1.0
    min_clients: Count | None = None
    round_timeout: PositiveFloat = 7200.0

    @field_validator("round_timeout")
    @classmethod
    def _check_timeout(cls, seconds: float, info: ValidationInfo) -> float:
        """Stored terms may hold a longer one, which Flower never honoured."""
        is_stored = info.context in (STORED, AGREED)
        require(
            seconds <= MAX_ROUND_SECONDS or is_stored,
            f"must be at most {MAX_ROUND_SECONDS} seconds, as Flower drops a message after 12 hours",
        )
        return min(seconds, MAX_ROUND_SECONDS)

    @model_validator(mode="after")
    def _check_assignments(self) -> Self:
        last = max(self.client_assignments, default=0)
        require(
            self.partitioning != "category" or last < self.num_clients,
            f"client_assignments names client {last}, but num_clients is {self.num_clients} (they count from 0)",
        )
        return self


class Model(Record):
    detector: str = registry.DEFAULT_METHOD
    params: Params = Field(default_factory=dict)
    lessons_only: bool = False
    backbone: str = DINO
    weights: UserPath | None = None
    layers: Names = Field(default=["layer2", "layer3"], min_length=1)
    blocks: Annotated[list[Annotated[int, Field(ge=1, le=DINO_BLOCKS)]], LISTED] = Field(default_factory=list)
    precision: Annotated[Precision, ANY_CASE] = "float32"
    coreset_ratio: Share = 0.1
    neighborhood_size: int = Field(default=3, ge=1, le=31)
    use_faiss: bool = True
    max_memory_samples: BankRows | None = None

    @field_validator("neighborhood_size")
    @classmethod
    def _check_odd(cls, size: int) -> int:
        require(size % 2, "must be odd, so that the window has a centre")
        return size

    @model_validator(mode="after")
    def _check_kind(self, info: ValidationInfo) -> Self:
        require(
            self.detector in (LESSONS, *ON_LESSONS) or not self.lessons_only,
            f"lessons_only needs the detector {LESSONS}",
        )
        if info.context != STORED:
            registry.check_params(self.detector, self.params)
        return self


class Aggregation(Record):
    strategy: str = "federated_coreset"
    params: Params = Field(default_factory=dict)
    global_bank_size: BankRows = 10_000
    weighted_by_samples: bool = True
    oversample_factor: float = Field(default=2.0, ge=1, le=100)
    client_scoring: Annotated[Literal["none", "zscore"], ANY_CASE] = "none"
    zscore_threshold: PositiveFloat = 2.5
    num_byzantine: Natural | None = None
    nearest_neighbor_mixing: bool = False
    keep_own_bank: bool = False

    @model_validator(mode="after")
    def _check_rule(self, info: ValidationInfo) -> Self:
        if info.context == STORED:
            return self
        defence = find_defence(self.strategy)
        plugins.check_params(defence.function, self.params, plugins.offered_by(RuleInputs))
        require(
            defence.aligned or not self.nearest_neighbor_mixing,
            f"nearest_neighbor_mixing works on aligned rows, which {self.strategy} does not use",
        )
        return self


class Attack(Record):
    type: str = "none"
    params: Params = Field(default_factory=dict)
    malicious_fraction: float = Field(default=0.2, ge=0, lt=1)
    planted_share: Probability = 0.33
    set_aside: bool = False
    plant_test_defects: bool = False

    @model_validator(mode="after")
    def _check_params(self, info: ValidationInfo) -> Self:
        if self.type == "none":
            require(not self.params, "params are given, but the attack's type is none")
        elif info.context != STORED:
            plugins.check_params(registry.find_attack(self.type).function, self.params, plugins.offered_by(Knowledge))
        return self


class Privacy(Record):
    enabled: bool = True
    epsilon: float = Field(default=1.0, ge=0.1, le=100)
    delta: float = Field(default=1e-5, ge=1e-10, le=0.1)
    clipping_norm: PositiveFloat = 1.0
    unit: Annotated[Literal["image", "group", "patch"], ANY_CASE] = "image"
    noise: Annotated[Literal["site", "shared"], ANY_CASE] = "site"
    dropouts: Natural = 0
    colluders: Natural = 0
    ledger_dir: Annotated[UserPath, AfterValidator(Path.absolute)] | None = None
    lifetime_epsilon: PositiveFloat | None = None
    lifetime_delta: Probability | None = None
    reply_seconds: float | None = Field(default=None, ge=0, le=MAX_ROUND_SECONDS)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        require(
            self.ledger_dir or not (self.lifetime_epsilon or self.lifetime_delta),
            "a lifetime budget needs a ledger_dir, to remember what earlier runs spent",
        )
        require(
            self.noise == "shared" or not (self.dropouts or self.colluders),
            "dropouts and colluders size shared noise, but noise is 'site'",
        )
        return self

    def ledger(self, fresh: Path) -> Ledger:
        """The lasting ledger, or without one a new ledger in `fresh`."""
        return Ledger(self.ledger_dir or fresh, self.lifetime_epsilon, self.lifetime_delta)


class Preprocessing(Record):
    size: tuple[Side, Side] | None = None
    center_crop: tuple[Side, Side] | None = None
    tiles: tuple[Tiles, Tiles] = (1, 1)
    resize_small: tuple[Side, Side] | None = None
    resize_large: tuple[Side, Side] | None = None
    normalize_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    normalize_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    normalize_as_trained: bool = False
    bit_depth: int = Field(default=16, ge=8, le=16)


class Training(Record):
    batch_size: Count = 32
    num_workers: int = Field(default=4, ge=0, le=64)
    device: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = "auto"
    ray_workers: Natural | None = None
    ray_address: str | None = None


class Inference(Record):
    num_neighbors: int = Field(default=1, ge=1, le=100)
    anomaly_threshold: float | None = None
    false_alarm_rate: Probability = 0.05
    expect_other_sites_parts: bool = False


class Output(Record):
    dir: UserPath = Path("outputs/federated")
    save_memory_bank: bool = True
    save_client_stats: bool = True
    save_uploads: bool = True
    save_maps: bool = False
    measure_sight: bool = True
    checkpoint_every: Natural = 1
    max_measured_sites: Count = 50


class Config(Record):
    seed: Natural = 42
    data: Data = Data()
    federated: Federated = Federated()
    model: Model = Model()
    aggregation: Aggregation = Aggregation()
    attack: Attack = Attack()
    differential_privacy: Privacy = Privacy(enabled=False)
    preprocessing: Preprocessing = Preprocessing()
    training: Training = Training()
    inference: Inference = Inference()
    fairness: FairnessConfig = FairnessConfig(enabled=True)
    output: Output = Output()

    @field_validator("fairness", mode="before")
    @classmethod
    def _fairness_is_on(cls, section: Any) -> Any:
        if not isinstance(section, dict | None):
            return section
        keys = [field.name for field in fields(FairnessConfig)]
        for key in section or {}:
            require(key in keys, unknown("key", key, keys))
        return {"enabled": True} | (section or {})

    @property
    def privacy(self) -> Privacy | None:
        return self.differential_privacy if self.differential_privacy.enabled else None

    def guarantee(self, sites: int) -> PrivacyGuarantee | None:
        """The guarantee of a run of that many sites, or None without privacy."""
        privacy = self.privacy
        if not privacy:
            return None
        # A changed image moves a row twice as far as a missing one, and a group can add to two releases.
        is_in_two = privacy.unit == "group" and self.method.learns_from_defects and self.method.sends_of_good_photos
        counts_twice = privacy.unit == "patch" or is_in_two
        return PrivacyGuarantee(
            epsilon=privacy.epsilon,
            delta=privacy.delta,
            sites=sites,
            shared=privacy.noise == "shared",
            dropouts=privacy.dropouts,
            colluders=privacy.colluders,
            sensitivity=math.sqrt(2) if counts_twice else 1,
        )

    def without(self, section: str) -> Self:
        """The config with the section's defaults, which for `attack` and `differential_privacy` mean none."""
        return self.model_copy(update={section: getattr(Config(), section)})

    def with_kinds(self, kinds: Sequence[str]) -> Self:
        """The config whose method is told of these kinds of defect, unless its params name some already."""
        params = registry.find_method(self.model.detector).params_for_kinds(kinds) | self.model.params
        return self.model_copy(update={"model": self.model.model_copy(update={"params": params})})

    @property
    def detector(self) -> str:
        """The name of the method in effect, which differs where the one asked for cannot protect whole images."""
        protects_images = self.privacy and self.privacy.unit != "patch"
        return registry.in_private_runs(self.model.detector) if protects_images else self.model.detector

    @property
    def bank_size(self) -> int:
        return min(self.aggregation.global_bank_size, self.model.max_memory_samples or MAX_BANK_ROWS)

    @property
    def rule(self) -> Rule:
        aggregation = self.aggregation
        return Rule(
            strategy=aggregation.strategy,
            params=aggregation.params,
            bank_size=self.bank_size,
            num_byzantine=aggregation.num_byzantine,
            zscore_threshold=aggregation.zscore_threshold if aggregation.client_scoring == "zscore" else None,
            nearest_neighbor_mixing=aggregation.nearest_neighbor_mixing,
            weighted_by_samples=aggregation.weighted_by_samples,
            oversample_factor=aggregation.oversample_factor,
            seed=self.seed,
        )

    @property
    def _own_bank_leads(self) -> bool:
        """A private PatchCore run's, unless the user has put the own bank or a threshold on the Gaussian's scale."""
        stands_in = self.model.detector == registry.DEFAULT_METHOD != self.detector
        return stands_in and not self.aggregation.keep_own_bank and self.inference.anomaly_threshold is None

    @property
    def method(self) -> Method:
        """The method in effect. It can say what it needs and sends, but takes `method_for` to do any work."""
        privacy = self.privacy
        settings = Settings(
            seed=self.seed,
            rounds=self.federated.num_rounds,
            false_alarm_rate=self.inference.false_alarm_rate,
            check_labels=self.data.check_labels,
            rule=self.rule,
            coreset_ratio=self.model.coreset_ratio,
            num_neighbors=self.inference.num_neighbors,
            keep_own_bank=self.aggregation.keep_own_bank or find_defence(self.aggregation.strategy).own_bank,
            own_bank_leads=self._own_bank_leads,
            shares_good_parts=not self.model.lessons_only and self.model.detector not in ON_LESSONS,
            samples_sites=self.federated.sample_share < 1,
            private=bool(privacy),
            protects_groups=bool(privacy and privacy.unit == "group"),
            clipping_norm=privacy.clipping_norm if privacy else None,
        )
        params = self.model.params if registry.is_private_form(self.detector, self.model.detector) else {}
        return registry.make_method(self.detector, settings, params)

    def method_for(self, shape: Shape) -> Method:
        """The method in effect, for patches of that shape."""
        method = self.method.for_patches(shape)
        registry.check_rounds(self.detector, method)
        return method
