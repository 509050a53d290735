"""A suite after validation."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from gpubench.ops import Attention, Case, Op
from gpubench.suite.schema import Omission
from gpubench.suite.serving import Serving
from gpubench.units import listing


@dataclass(frozen=True)
class Variant:
    """A layer at another density or swept size, or in one bucket of lengths. It is no part of the step."""

    label: str
    op: Op
    share: float | None = None  # of the batches, for a bucket
    sweep: dict[str, int] = field(default_factory=dict)

    def name(self, layer: str) -> str:
        return f"{layer}@{self.label}"


@dataclass(frozen=True)
class Layer:
    name: str
    op: Op  # at the first of the batches
    batches: tuple[int, ...]
    dtypes: tuple[str, ...]
    passes: tuple[str, ...]
    tiles: dict[str, dict[str, int]]  # by pass
    search: dict[str, dict[str, list[int]]]  # by pass
    repeat: int = 1  # how often the network has it; 0 for an aside
    variants: tuple[Variant, ...] = ()
    tied: bool = False  # its weights are another layer's
    sweep: dict[str, int] = field(default_factory=dict)  # the first value of each size that is swept
    step_name: str | None = None  # in a suite of several steps, such as a language model's. No file can set this

    def describe(self) -> dict[str, Any]:
        """The layer as a suite file would give it with nothing left to defaults."""
        fields = self.op.describe() | ({"repeat": self.repeat} if self.repeat else {"aside": True})
        fields |= {"step_name": self.step_name} if self.step_name else {}
        choices = {"batch": list(self.batches), "dtype": list(self.dtypes), "passes": list(self.passes)}
        return {"name": self.name, "op": self.op.name, **fields, **choices, "tile": self.tiles, "search": self.search}


class LeftOut(Struct, kw_only=True):
    """What a suite lacks of its model, as shares of the whole model's work."""

    what: list[str]  # the heaviest first
    flops_share: float
    bytes_share: float
    products: bool
    is_weighed: bool = True  # no work of unknown size is among it
    unknown: list[str] = []  # which of `what` that is

    def __str__(self) -> str:
        if not self.is_weighed:  # any share would be a guess
            known = [what for what in self.what if what not in self.unknown] if self.unknown else []
            return (
                f"Left out of the step: work of unknown size ({listing(self.unknown or self.what)})"
                f"{f', and {listing(known)}' if known else ''}. It may be most of the model, so this is NOT the "
                "model's time."
            )
        flops, moved = (
            f"{share:.1%}" if share >= 0.0005 or not share else "under 0.1%"
            for share in (self.flops_share, self.bytes_share)
        )
        amount = f"{flops} of the model's FLOPs and {moved} of its memory traffic"
        warning = " Matrix products are among it, so this is NOT the model's time." if self.products else ""
        return f"Left out of the step: {amount} ({listing(self.what)}).{warning}"


@dataclass(frozen=True)
class Suite:
    name: str
    source: str  # the file, for messages
    layers: tuple[Layer, ...]
    trials: int | None = None  # what --trials defaults to
    description: str = ""
    is_model: bool = False  # its layers are one network's step, so they can change their batch only together
    omissions: tuple[Omission, ...] = ()
    counted_parameters: int | None = None  # in the model itself, where an import could count them
    fallback_dtype: str | None = None  # for a device that lacks a layer's own
    module: str | None = None  # the PyTorch module that it was read from, to time beside it. No file can set this
    serving: Serving | None = None  # the question that `llm` made it to answer

    @property
    def parameters(self) -> int:
        own = sum(layer.repeat * layer.op.parameters for layer in self.layers if not layer.tied)
        return self.counted_parameters or own + sum(one.parameters for one in self.omissions)

    @property
    def misfit(self) -> str | None:
        """Why it has no layers, if it is of a language model that does not fit."""
        return self.serving.misfit if self.serving and not self.layers else None

    @property
    def left_out(self) -> LeftOut | None:
        if not self.omissions:
            return None
        has_backward = any(one.backward for one in self.omissions)  # without it, forward passes are set side by side
        cases = [
            (layer.repeat, Case(layer.op, pass_, layer.dtypes[0]))
            for layer in self.layers
            for pass_ in (layer.passes if has_backward else ["forward"])
        ]
        flops, moved = sum(one.flops for one in self.omissions), sum(one.bytes for one in self.omissions)
        all_flops = flops + sum(repeat * case.flops for repeat, case in cases) or 1
        all_bytes = moved + sum(repeat * case.bytes for repeat, case in cases) or 1
        heaviest = sorted(
            self.omissions, key=lambda one: (one.products, one.flops / all_flops + one.bytes / all_bytes)
        )[::-1]
        unknown = list(dict.fromkeys(one.what for one in heaviest if one.is_unknown))
        return LeftOut(
            what=list(dict.fromkeys(one.what for one in heaviest)),
            flops_share=flops / all_flops,
            bytes_share=moved / all_bytes,
            products=any(one.products for one in heaviest),
            is_weighed=not unknown,
            unknown=unknown,
        )


def weight_of(repeat: int, variant_of: str | None) -> int:
    """How often a case counts in the step. An aside has no repeats, and a bucket or swept size is no part of it."""
    return 0 if variant_of else repeat


@dataclass(frozen=True)
class Entry:
    """A case, with the layer that asked for it and that layer's advice on tiles."""

    layer: str
    case: Case
    tile: dict[str, int] = field(default_factory=dict, hash=False)
    search: dict[str, list[int]] = field(default_factory=dict, hash=False)
    repeat: int = 1
    variant_of: str | None = None
    share: float | None = None
    sweep: dict[str, int] = field(default_factory=dict, hash=False)
    tied: bool = False
    fallback_dtype: str | None = None  # its suite's, unless --dtype chose the case's
    step_name: str | None = None

    @property
    def weight(self) -> int:
        return weight_of(self.repeat, self.variant_of)

    @property
    def held_bytes(self) -> dict[str, int]:
        """What a model has to keep on the device for one such layer and pass, at the least."""
        case, op = self.case, self.case.op
        holds_weights = case.pass_ != "gradient" and not self.tied
        cached = op.cached_elements if isinstance(op, Attention) and case.pass_ == "forward" else 0
        itemsize = case.precision.operands.itemsize
        return {"weight_bytes": case.weight_bytes if holds_weights else 0, "cache_bytes": cached * itemsize}

    @property
    def place(self) -> dict[str, Any]:
        """How the case counts in its suite."""
        variant = {"variant_of": self.variant_of, "batch_share": self.share, "sweep": self.sweep}
        return {"layer": self.layer, "repeat": self.repeat, "step_name": self.step_name} | variant
