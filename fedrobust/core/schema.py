"""The base of every validated record, and its error messages."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from fedrobust.core.errors import FedRobustError, unknown

T = TypeVar("T")


class Record(BaseModel):
    """Immutable, finite, and with no key that it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if data is None:  # a YAML section with nothing under it
            return {}
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return data


def validate(kind: type[T], data: object, source: object, context: str | None = None) -> T:
    """`data` as a `kind`, or an error that names `source` and the first bad key."""
    try:
        return TypeAdapter(kind).validate_python(data, context=context)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] not in ("value_error", "missing"):
            cause += f", not {first['input']!r:.80}"
        where = ".".join(map(str, first["loc"]))
        raise FedRobustError(": ".join(filter(None, (str(source), where, cause)))) from None
