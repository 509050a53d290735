"""A step of a language model as an engine runs it, before a batch, a format and a number of devices are chosen."""

from typing import Literal

from msgspec import Struct

from gpubench.ops import Op
from gpubench.suite.schema import Omission

Divided = Literal["heads", "heads of keys", "hidden units", "vocabulary"]


class Cut(Struct, frozen=True, array_like=True):
    """A stretch of a part's width that devices divide among them."""

    what: Divided
    count: int  # of those
    width: int  # that all of them take


class Part(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A layer, or work that is left out, for one sequence."""

    name: str
    op: Op | None = None
    omission: Omission | None = None
    repeat: int = 1
    cuts: tuple[Cut, ...] = ()  # with none, each device repeats all of it
    sums: bool = False  # it is a dense layer's input that is cut, so each device gives a term of its output
    is_last: bool = False  # it works on a sequence's last token only
    tied: bool = False
    by_weights: bool = False  # it is a matmul whose second operand is the same for every sequence
    is_quantisable: bool = False  # --weights applies to it
    is_quantised: bool = False  # as the model is published
    kept: int | None = None  # of a cache, the most tokens that are held
    state: int = 0  # the numbers that a scan carries from token to token, in the step's dtype
    wide_state: int = 0  # and those in float32


class Published(Struct, frozen=True, omit_defaults=True):
    """How the config says that the weights are stored."""

    weights: str | None = None
    group: int | None = None
    notes: tuple[str, ...] = ()
    refusal: str | None = None  # why that cannot be run
