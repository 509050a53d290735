"""Named constants for a Triton program. Triton would take a NamedTuple apart, so they are an object of their own."""

from typing import Any

import triton.language as tl

from gpubench.backends.product import Axis
from gpubench.files import digest


class Frozen:
    def __init__(self, **values: Any) -> None:
        self._values = values
        self._name = f"c{digest(repr(sorted(values.items())))}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return tl.constexpr(self._values[name])

    def __repr__(self) -> str:
        """Short and plain, since Triton puts it into the names of functions and files."""
        return self._name

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self._name)


def frozen(value: Any) -> Any:
    """Converts a NamedTuple, and those within it, to Frozen. An Axis also gets its `size`."""
    if not hasattr(value, "_asdict"):
        return value
    size = {"size": value.size} if isinstance(value, Axis) else {}
    return Frozen(**{name: frozen(item) for name, item in value._asdict().items()}, **size)
