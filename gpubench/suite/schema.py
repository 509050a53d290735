"""The keys of a suite file other than an op's own fields, and the wording of what is wrong with any of them."""

from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from gpubench.errors import suggest
from gpubench.ops.fields import Count, Fields, Switch, whole
from gpubench.suite import limits
from gpubench.suite.names import dtype_name, pass_name
from gpubench.text import CONTROLS

Model = TypeVar("Model", bound=BaseModel)

# The parameters of the float32 GPU kernels, which are the ones that a suite's tiles describe.
TILE_PARAMETERS = ("x", "y", "z", "lanes", "depth", "waves")


def _as_list(value: Any) -> list[Any]:
    if value == []:
        raise ValueError("the list is empty")
    values = value if isinstance(value, list) else [value]
    limits.require_within(len(values), limits.LISTED_VALUES, "values in a list")
    return values


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(map(repr, values))) < len(values):
        twice = next(value for index, value in enumerate(values) if value in values[:index])
        raise ValueError(f"{twice!r:.60} is listed twice")
    return values


def listed(value: Any) -> list[Any]:
    return _distinct(_as_list(value))


def _unswept(value: Any) -> Any:
    """A list of batches is a sweep already."""
    return value["sweep"] if isinstance(value, dict) and value.keys() == {"sweep"} else value


def _named(tile: Any) -> Any:
    if isinstance(tile, list) and len(tile) != 3:
        raise ValueError(f"a tile written as a list has three numbers, [x, y, z]; got {len(tile)}")
    return dict(zip("xyz", tile, strict=True)) if isinstance(tile, list) else tile


def _by_pass(table: Any) -> Any:
    if not isinstance(table, dict):
        raise ValueError("expected a table with a key for each pass, such as forward = { x = 4, y = 8, z = 32 }")
    names = _distinct([pass_name(key) for key in table])
    return dict(zip(names, table.values(), strict=True))


def _parameters(table: dict[str, Any]) -> dict[str, Any]:
    for name, values in table.items():
        if name not in TILE_PARAMETERS:
            raise ValueError(f"unknown tile parameter '{name}'; {suggest(name, TILE_PARAMETERS)}")
        if name != "waves" and 0 in _as_list(values):
            raise ValueError(f"{name} must be at least 1")
    return table


def _printable(name: str) -> str:
    if not name.strip() or CONTROLS.search(name):
        raise ValueError(f"{name!r} is blank or has control characters")
    return name


_Name = Annotated[str, AfterValidator(_printable)]
_Setting = Annotated[int, Field(strict=True, ge=0, le=65536), BeforeValidator(whole)]
_ONE_OR_MORE = (BeforeValidator(_as_list), AfterValidator(_distinct))
_Counts = Annotated[list[Count], *_ONE_OR_MORE]
_Batches = Annotated[_Counts, BeforeValidator(_unswept)]
_DTypes = Annotated[list[Annotated[str, BeforeValidator(dtype_name)]], *_ONE_OR_MORE]
_Passes = Annotated[list[Annotated[str, BeforeValidator(pass_name)]], *_ONE_OR_MORE]
_Tile = Annotated[dict[str, _Setting], BeforeValidator(_named), AfterValidator(_parameters)]
_Ranges = Annotated[dict[str, Annotated[list[_Setting], *_ONE_OR_MORE]], AfterValidator(_parameters)]


class Inherited(Fields):
    """What a suite sets for all of its layers, and a layer for itself."""

    batch: _Batches | None = None
    dtype: _DTypes | None = None
    input: dict[str, Any] | None = None
    buckets: Any = None  # checked against each layer's input
    search: Annotated[dict[str, _Ranges], BeforeValidator(_by_pass)] = Field(default_factory=dict)


class Buckets(Fields):
    buckets: _Counts


_Amount = Annotated[int, Field(strict=True, ge=0), BeforeValidator(whole)]


class Omission(Fields):
    """Part of a model that no layer stands for, with its work at the suite's batch."""

    what: _Name
    count: _Amount = 1
    flops: _Amount = 0
    bytes: _Amount = 0
    parameters: _Amount = 0
    products: Switch = False  # it has matrix products, or if `flops` is 0, work of unknown size that may be some
    backward: Switch = False  # it is work of the backward pass, and not of the forward one

    @property
    def is_unknown(self) -> bool:
        return self.products and not self.flops

    def scaled(self, factor: float) -> "Omission":
        return self.model_copy(update={"flops": round(self.flops * factor), "bytes": round(self.bytes * factor)})


class SuiteKeys(Inherited):
    name: _Name | None = None
    description: str = ""
    trials: Count | None = None
    model: Switch = False
    parameters: _Amount | None = None
    fallback_dtype: Annotated[str, BeforeValidator(dtype_name)] | None = None
    left_out: list[Omission] = Field(default_factory=list)
    layer: list[dict[str, Any]] = Field(default_factory=list)


class LayerKeys(Inherited):
    name: _Name | None = None
    op: str
    repeat: Count = 1
    aside: Switch = False
    tied: Switch = False
    passes: _Passes | None = None
    tile: Annotated[dict[str, _Tile], BeforeValidator(_by_pass)] = Field(default_factory=dict)


_EXPECTED: dict[str, Callable[[dict[str, Any]], str]] = {
    "int_type": lambda _: "expected a whole number",
    "float_type": lambda _: "expected a number",
    "bool_type": lambda _: "expected true or false",
    "string_type": lambda _: "expected text in quotes",
    "dict_type": lambda _: "expected a table such as { key = value }",
    "finite_number": lambda _: "expected a finite number",
    "literal_error": lambda context: f"expected {context['expected']}",
    "extra_forbidden": lambda _: "unknown key",
    "model_type": lambda _: "expected a table such as { key = value }",
    "list_type": lambda _: "expected a list",
    "greater_than_equal": lambda context: f"must be at least {context['ge']:g}",
    "less_than_equal": lambda context: f"must be at most {context['le']:g}",
    "less_than": lambda context: f"must be under {context['lt']:,}",
}


def refuse_unknown(table: dict[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            raise ValueError(f"unknown key {key!r:.80}; {suggest(key, known)}")


def validate(model: type[Model], table: dict[str, Any]) -> Model:
    """The table as a model; ValueError naming the field if it is not one."""
    refuse_unknown(table, model.model_fields)
    try:
        return model.model_validate(table)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        if error["type"] == "missing":
            problem = "this key is required"
        elif error["type"] == "value_error":
            problem = str(error["ctx"]["error"])
        elif error["type"] in _EXPECTED:
            problem = f"{_EXPECTED[error['type']](error.get('ctx', {}))}, got {error['input']!r:.60}"
        else:
            problem = f"{error['msg']}, got {error['input']!r:.60}"
        field = ".".join(part for part in error["loc"] if isinstance(part, str) and not part.startswith("<"))
        raise ValueError(f"{field}: {problem}" if field else problem) from None
