"""A mixture of experts. PyTorch has no fused one, so the ways in which transformers spells it race each other."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.compiled import Fusable
from gpubench.backends.torch.layers import FUNCTION_OF
from gpubench.backends.torch.quantised import TorchQuantised, to_fp8
from gpubench.backends.torch.vendor import PassFunction, Tensors
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Dense, Moe, Vector
from gpubench.ops.quantised import FORMATS

GROUPED, LOOP, GATHERED = range(3)  # the tile's forms
_ALIGNMENT = 16  # bytes, of which a grouped product wants every row to be a multiple
_MOST_GATHERED = 32  # pairs, each of which gets a copy of its expert
_GROUPED_SM = range(90, 110)  # where a grouped product is one kernel. Elsewhere it loops, and waits for the host

Layer = tuple[Any, Any, Any]  # all experts' weights, their fp8 scales or None, and their biases or None


def _hidden(projected: Any, function: str, gated: bool) -> Any:
    if not gated:
        return FUNCTION_OF[function](projected)
    gate, other = projected.chunk(2, -1)
    return FUNCTION_OF[function](gate) * other


def _weighted(results: Any, shares: Any) -> Any:
    """Each token's sum, from a row for each pair."""
    return torch.bmm(shares.to(results.dtype)[:, None], results.view(*shares.shape, -1))[:, 0]


def _grouped(x: Any, choices: Any, shares: Any, up: Layer, down: Layer, function: str, gated: bool) -> Any:
    experts, order = choices.flatten().sort()
    every = torch.arange(len(up[0]), dtype=experts.dtype, device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)

    def affine(rows: Any, layer: Layer) -> Any:
        w, scales, b = layer
        if scales is None:
            sums = torch._grouped_mm(rows, w.mT, ends)
        else:
            codes, row_scales = to_fp8(rows, rows.shape[1])
            sums = torch._scaled_grouped_mm(codes, w.mT, row_scales[:, 0], scales[..., 0], ends, out_dtype=rows.dtype)
        return sums if b is None else sums + b[experts]

    results = affine(_hidden(affine(x[order // choices.shape[1]], up), function, gated), down)
    return _weighted(torch.empty_like(results).index_copy_(0, order, results), shares)


def _gathered(x: Any, choices: Any, shares: Any, up: Layer, down: Layer, function: str, gated: bool) -> Any:
    def affine(rows: Any, layer: Layer) -> Any:
        w, _, b = layer
        sums = torch.bmm(w[choices.flatten()], rows[..., None])[..., 0]
        return sums if b is None else sums + b[choices.flatten()]

    projected = affine(x[:, None].expand(-1, choices.shape[1], -1).flatten(0, 1), up)
    return _weighted(affine(_hidden(projected, function, gated), down), shares)


class TorchMoe(Fusable):
    weight_formats = tuple(FORMATS)

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Moe)
        self._op = op = case.op
        # Quantised experts are each multiplied as a dense layer of their shape would be.
        self._dense = {}
        for side, matrix in op.quantised.items():
            sizes = {"input": Vector(features=matrix.features), "units": matrix.units, "batch": op.pairs // op.chosen}
            dense = Dense.model_validate(sizes | {"weights": op.weights, "group": op.group})
            self._dense[side] = TorchQuantised(Case(dense, "forward", case.dtype), device)

    def unsupported(self) -> str | None:
        return (self._dense["up"].unsupported() if self._dense else None) or super().unsupported()

    @property
    def prepares(self) -> bool:
        return bool(self._dense)

    @property
    def _is_one_kernel(self) -> bool:
        """Whether a grouped product is."""
        return self.device.kind == "cuda" and self.device.sm in _GROUPED_SM and self.case.dtype == "bfloat16"

    @property
    def _forms(self) -> list[int]:
        op, size = self._op, self.case.itemsize(self.case.inputs["w_up"])
        is_aligned = op.features * size % _ALIGNMENT == op.units * size % _ALIGNMENT == 0
        groups = is_aligned and (not op.weights or (op.weights == "fp8" and self._is_one_kernel))
        gathers = self.device.kind == "cuda" and not op.weights and op.pairs <= _MOST_GATHERED
        return [form for form, has_it in {GROUPED: groups, LOOP: True, GATHERED: gathers}.items() if has_it]

    def notes(self) -> list[str]:
        weights = self._op.weights
        each = f", which dequantises their {weights} weights" if weights else ""
        each += " or with packed=1 uses a packed product" if "packed" in self.space() else ""
        forms = {
            GROUPED: f"a sort and two calls of {'_scaled_grouped_mm' if weights else 'grouped_mm'}",
            LOOP: f"a loop over the chosen experts{each}",
            GATHERED: "bmm on copies of the chosen experts",
        }
        ways = " or ".join(f"{forms[form]} (form={form})" for form in self._forms)
        return [f"PyTorch has no fused mixture of experts, so its time is that of {ways}"]

    def space(self) -> dict[str, list[int]]:
        """Only a form that never waits for the host can be compiled whole."""
        forms, has_packed = self._forms, [("packed" in one.space()) for one in self._dense.values()]
        compiles = GATHERED in forms or (GROUPED in forms and self._is_one_kernel)
        packed = {"packed": [0, 1]} if has_packed and all(has_packed) else {}
        return {"form": forms} | packed | ({"compiled": super().space()["compiled"]} if compiles else {})

    def impossible(self, tile: Tile) -> str | None:
        if tile.get("packed") and tile["form"] != LOOP:
            return "only the loop has packed products"
        if tile.get("compiled") and (tile["form"] == LOOP or (tile["form"] == GROUPED and not self._is_one_kernel)):
            return "this form waits for the host, and so cannot be compiled"
        return super().impossible(tile)

    def may_be_refused(self, tile: Tile) -> bool:
        """Which grouped and packed products a GPU has depends on its generation, and on the version of PyTorch."""
        is_optional = tile["form"] == GROUPED or bool(tile.get("packed"))
        return (is_optional and self.device.kind == "cuda") or super().may_be_refused(tile)

    def hidden_bytes(self) -> int:
        """The pairs' rows at every stage, and any copies of the chosen experts."""
        op, size = self._op, self.case.precision.operands.itemsize
        rows = op.pairs * (3 * op.features + 2 * op.projections + op.units) * (12 if op.quantises_activations else size)
        copies = op.pairs * (GATHERED in self._forms) or op.chosen * ("packed" in self.space())
        dequantising = max((one.hidden_bytes() for one in self._dense.values()), default=0)
        return rows + copies * self.case.weight_bytes // op.experts + dequantising

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        op, (x, choices, shares) = self._op, (tensors[name].flatten(0, -2) for name in ("x", "choices", "shares"))
        if tile["form"] == LOOP:
            return partial(self._loop, x, choices, shares, cache(partial(self._affine, tile, tensors)))
        up, down = (tuple(map(tensors.get, (f"w_{side}", f"w_{side}_scale", f"b_{side}"))) for side in ("up", "down"))
        formula = self.form(tile, _grouped if tile["form"] == GROUPED else _gathered)
        return lambda: (formula(x, choices, shares, up, down, op.function, op.gated),)

    def _affine(self, tile: Tile, tensors: Tensors, side: str, expert: int) -> Callable[[Any], Any]:
        """One of an expert's layers. A packed product's change of layout is made here, once."""
        bias = tensors[f"b_{side}"][expert] if self._op.bias else None
        if not self._dense:
            return partial(functional.linear, weight=tensors[f"w_{side}"][expert], bias=bias)
        dense = self._dense[side]
        names = zip(dense.matrix.names, self._op.quantised[side].names, strict=True)
        product = dense.product(tile, {own: tensors[name][expert] for own, name in names} | {"x": tensors["x"]})
        return product if bias is None else lambda rows: product(rows).add_(bias)

    def _loop(self, x: Any, choices: Any, shares: Any, affine: Callable[[str, int], Any]) -> tuple[Any]:
        op, y = self._op, torch.zeros_like(x)
        experts, order = choices.flatten().sort()
        chosen, counts = (one.tolist() for one in experts.unique_consecutive(return_counts=True))
        tokens, weights = (order // op.active).split(counts), shares.flatten()[order, None].split(counts)
        for expert, own, own_shares in zip(chosen, tokens, weights, strict=True):
            hidden = _hidden(affine("up", expert)(x[own]), op.function, op.gated)
            y.index_add_(0, own, affine("down", expert)(hidden).mul_(own_shares))
        return (y,)

    def export(self, name: str, result: Any) -> Any:
        return result.view(self.case.outputs[name].shape)


KERNELS = {"moe": TorchMoe}
