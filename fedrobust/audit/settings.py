"""An audit's config. The defaults differ by kind, and are the shipped files in configs/audits."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fedrobust.audit.shifts import CORRUPTIONS, SHIFTS
from fedrobust.config.files import overridden, read_settings, shipped
from fedrobust.config.keys import ANY_CASE, LISTED, Count, Names, Natural, Probability, UserPath
from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.core.schema import Record, validate


def _fraction(value: object) -> object:
    if not (isinstance(value, str) and "/" in value):
        return value
    above, _, below = value.partition("/")
    try:
        return float(Fraction(above) / Fraction(below))
    except ZeroDivisionError:
        raise FedRobustError("divides by zero") from None


def _shift(name: str) -> str:
    name = {"jpeg": "jpeg_compression", "pixelation": "pixelate"}.get(name, name)
    require(name in SHIFTS, unknown("shift", name, SHIFTS))
    return name


Norm = Annotated[Literal["linf", "l2"], ANY_CASE]
Epsilon = Annotated[float, BeforeValidator(_fraction), Field(ge=0)]
Epsilons = Annotated[list[Epsilon], LISTED, Field(min_length=1)]
Shifts = Annotated[list[Annotated[str, ANY_CASE, AfterValidator(_shift)]], LISTED, Field(min_length=1)]
Severities = Annotated[list[Annotated[int, Field(ge=0, le=5)]], LISTED, Field(min_length=1)]
Method = Literal["anomaly_map", "grad_cam", "integrated_gradients"]


class ShiftSettings(Record):
    images: Count
    names: Shifts = list(CORRUPTIONS)  # noqa: RUF012 (pydantic copies it)
    severities: Severities = [1, 2, 3, 4, 5]  # noqa: RUF012

    @property
    def conditions(self) -> list[tuple[str, int]]:
        return list(dict.fromkeys((name, severity) for name in self.names for severity in self.severities))


class ExplanationSettings(ShiftSettings):
    methods: Annotated[list[Method], LISTED]
    max_steps: Count = 512


class AdversarialSettings(Record):
    images: Count
    norms: Annotated[list[Norm], LISTED, Field(min_length=1)]
    linf: Epsilons
    l2: Epsilons
    attacks: Annotated[Names, Field(min_length=1)]
    steps: Count
    restarts: Natural
    queries: Count
    eot: Count = 9
    version: Literal["standard", "plus", "rand", "custom"] = "standard"
    custom: Annotated[list[Literal["apgd-ce", "apgd-dlr", "apgd-t", "fab", "fab-t", "square"]], LISTED] = []  # noqa: RUF012
    surrogate: str | None = None
    surrogate_weights: UserPath | None = None

    def epsilons(self, norm: str) -> list[float]:
        return sorted({0.0, *getattr(self, norm)})

    @field_validator("linf")
    @classmethod
    def _check_scale(cls, epsilons: list[float]) -> list[float]:
        require(max(epsilons) <= 1, "images run from 0 to 1, so write 8 grey levels as 8/255")
        return epsilons

    @model_validator(mode="after")
    def _check_custom(self) -> Self:
        require(bool(self.custom) == (self.version == "custom"), "version: custom and a list in custom go together")
        return self


class DefenceSettings(Record):
    preprocess: str | None = None
    modules: Names = Field(default_factory=list)


class DarSettings(Record):
    novel: UserPath | None = None
    accept: Probability = 0.95


class UncertaintySettings(Record):
    epsilon: Annotated[Epsilon, Field(le=1)] = 2 / 255
    steps: Count = 10


class MeasureSettings(Record):
    images: Count = 500
    draws: Count = 3
    steps: Count = 5
    bisections: Count = 10


class AuditConfig(Record):
    seed: Natural = 0
    images: Count
    shifts: ShiftSettings
    adversarial: AdversarialSettings
    explanations: ExplanationSettings
    defence: DefenceSettings = DefenceSettings()
    dar: DarSettings = DarSettings()
    uncertainty: UncertaintySettings = UncertaintySettings()
    measures: MeasureSettings = MeasureSettings()


def load_audit_config(kind: str, name: str | None, overrides: Mapping[str, Any]) -> AuditConfig:
    dotted: dict[str, Any] = {}
    for section, content in (read_settings(name) if name else {}).items():
        if isinstance(content, dict):
            dotted |= {f"{section}.{key}": value for key, value in content.items()}
        elif content is not None:
            dotted[str(section)] = content
    defaults = read_settings(shipped(f"audits/{kind}_audit.yaml"))
    return validate(AuditConfig, overridden(defaults, dotted | dict(overrides)), name or "the audit's settings")
