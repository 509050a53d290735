"""The kinds of value in a suite file, and the spellings accepted for them."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def whole(value: Any) -> Any:
    """128.0 and "128" can only mean 128. Anything else is left to be refused."""
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,18}(\.0)?\s*", value):
        return int(value.strip().removesuffix(".0"))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _real(value: Any) -> Any:
    is_number = isinstance(value, str) and re.fullmatch(
        r"\s*[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\s*", value
    )
    return float(value) if is_number else value


def _truth(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value


Count = Annotated[int, Field(strict=True, ge=1, lt=2**31), BeforeValidator(whole)]
CountOrZero = Annotated[int, Field(strict=True, ge=0, lt=2**31), BeforeValidator(whole)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False), BeforeValidator(_real)]
Switch = Annotated[bool, Field(strict=True), BeforeValidator(_truth)]
# A switch that is None when it is off, so that it stays out of the keys of cases that do not use it.
Option = Annotated[Switch | None, AfterValidator(lambda is_on: is_on or None)]


class Fields(BaseModel):
    """Values from a suite file: unknown keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid")
