"""A dense layer with quantised weights. PyTorch's packed product, where it has one, races dequantising and multiplying.

Only a change of layout is made ahead of the timing, as an engine makes it when it loads a model.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.compiled import Fusable
from gpubench.backends.torch.vendor import PassFunction, Tensors
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Dense
from gpubench.ops.codes import E4M3, INT8, Code
from gpubench.ops.quantised import FORMATS, Quantised
from gpubench.threads import spans

Product = Callable[[Any], Any]  # from [rows, features] to [rows, units]

_MOST_PACKED_ROWS = 256  # the packed integer products unpack the weights again for every few rows
_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 26}  # weights that are dequantised, which on a CPU then stay in the cache
_LEAST_UNITS_A_ROW = 2  # of those, so that a long batch is not read again for every few units
_INT4_GROUPS = (32, 64, 128, 256)
_LEAST_SCALE = 2.0**-126


def _table(code: Code, dtype: Any, device: Any) -> Any:
    """Each byte's values as one integer, since PyTorch looks those up fastest."""
    values = torch.from_numpy(code.decode(torch.arange(256, dtype=torch.uint8).numpy())).to(device, dtype)
    return values.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[values.nbytes // 256])


def _decoded(stored: Any, table: Any, dtype: Any) -> Any:
    return table.index_select(0, stored.view(torch.uint8).flatten().int()).view(dtype).view(len(stored), -1)


def _dequantised(stored: Any, table: Any, scales: Any, group: int, dtype: Any) -> Any:
    """[units, features], from a scale for each unit and group. Without a table, PyTorch converts the codes itself."""
    values = stored.to(dtype) if table is None else _decoded(stored, table, dtype)
    if values.shape[1] % group:
        return values.mul_(scales.repeat_interleave(group, 1)[:, : values.shape[1]])
    return values.view(len(values), -1, group).mul_(scales[..., None]).view(values.shape)


def to_fp8(x: Any, group: int) -> tuple[Any, Any]:
    """Rows in e4m3, and their scales as [rows, groups]."""
    features = x.shape[1]
    groups = (functional.pad(x, (0, -features % group)) if features % group else x).float().view(len(x), -1, group)
    scales = (groups.abs().amax(2, keepdim=True) / E4M3.largest).clamp(min=_LEAST_SCALE)
    return (groups / scales).to(torch.float8_e4m3fn).flatten(1)[:, :features], scales[..., 0]


class TorchQuantised(Fusable):
    weight_formats = tuple(FORMATS)

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Dense) and case.op.quantised
        self.op, self.matrix = case.op, case.op.quantised

    def unsupported(self) -> str | None:
        if self.device.kind == "cuda" and (reason := self.matrix.format.beyond(self.device.sm, self.case.dtype)):
            return reason
        return super().unsupported()

    @property
    def _packed_name(self) -> str | None:
        """That of PyTorch's own product for the case, if it has one. In other dtypes its CPU loops are scalar."""
        matrix, weights, is_cpu = self.matrix, self.matrix.format.name, self.device.kind == "cpu"
        if matrix.units % 16 or matrix.features % 32:
            return None
        if weights == "fp8" or (weights == "fp8_block" and not is_cpu and matrix.features % matrix.group == 0):
            return "_scaled_mm"
        if self.case.dtype != "bfloat16" or self.op.rows > _MOST_PACKED_ROWS:
            return None
        if weights == "int4" and matrix.group % _INT4_GROUPS[0] == 0:
            return "_weight_int4pack_mm"
        return "_weight_int8pack_mm" if weights == "int8" and matrix.groups == 1 else None

    def notes(self) -> list[str]:
        weights, unfused = self.matrix.format.name, "dequantising them and multiplying"
        if name := self._packed_name:
            return [f"with {weights} weights, PyTorch's time is that of {name} (packed=1) or of {unfused} (packed=0)"]
        return [f"PyTorch has no fused product for these {weights} weights, so its time is that of {unfused}"]

    def space(self) -> dict[str, list[int]]:
        """A CPU's compiler takes longer than the rest of the case."""
        compiled = super().space() if self.device.kind == "cuda" else {}
        return ({"packed": [0, 1]} if self._packed_name else {}) | compiled

    def impossible(self, tile: Tile) -> str | None:
        if tile.get("packed") and tile.get("compiled") and not self.matrix.format.quantises_activations:
            return "the packed product leaves nothing to compile"
        return super().impossible(tile)

    def may_be_refused(self, tile: Tile) -> bool:
        """Which packed products a GPU has depends on its generation, and on the versions of PyTorch and cuBLAS."""
        return bool(tile.get("packed") and self.device.kind == "cuda") or super().may_be_refused(tile)

    @property
    def _units_at_once(self) -> int:
        return max(_AT_ONCE[self.device.kind] // self.matrix.features, _LEAST_UNITS_A_ROW * self.op.rows)

    def hidden_bytes(self) -> int:
        dequantised = min(self._units_at_once, self.matrix.units) * self.matrix.features
        return super().hidden_bytes() + 12 * dequantised + 12 * self.op.rows * self.matrix.features

    def product(self, tile: Tile, tensors: Tensors) -> Product:
        """That with the tensors' weights, of any number of rows like their `x`."""
        if not tile.get("packed"):
            return self._unfused(tile, tensors)
        if self.matrix.format.quantises_activations:
            return self._scaled(tile, tensors)
        return (_int8_product if self.matrix.format.code == INT8 else _int4_product)(self.matrix, tensors)

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        x, bias, product = tensors["x"].flatten(0, -2), tensors.get("b"), self.product(tile, tensors)

        def forward() -> tuple[Any, ...]:
            y = product(x) if bias is None else product(x).add_(bias)
            return (y.relu_() if self.op.relu else y,)

        return forward

    def export(self, name: str, result: Any) -> Any:
        return result.view(self.case.outputs[name].shape)

    def _scaled(self, tile: Tile, tensors: Tensors) -> Product:
        matrix, rounded, w, scales = self.matrix, self.form(tile, to_fp8), tensors["w"].t(), tensors["w_scale"]
        if matrix.format.name == "fp8":

            def by_rows(x: Any) -> Any:
                quantised, x_scales = rounded(x, matrix.group)
                return torch._scaled_mm(quantised, w, x_scales, scales.view(1, -1), out_dtype=x.dtype)

            return by_rows
        # cuBLAS wants every line of scales to be a multiple of four.
        scales = functional.pad(scales, (0, -matrix.groups % 4))[:, : matrix.groups].t()

        def by_blocks(x: Any) -> Any:
            quantised, x_scales = rounded(functional.pad(x, (0, 0, 0, -len(x) % 4)) if len(x) % 4 else x, matrix.group)
            return torch._scaled_mm(quantised, w, x_scales.t().contiguous().t(), scales, out_dtype=x.dtype)[: len(x)]

        return by_blocks

    def _unfused(self, tile: Tile, tensors: Tensors) -> Product:
        matrix, chosen, w = self.matrix, self.matrix.format, tensors["w"]
        dequantised, rounded = self.form(tile, _dequantised), self.form(tile, to_fp8)
        is_converted = chosen.code == INT8 or (chosen.code == E4M3 and self.device.kind == "cuda")
        table = None if is_converted else _table(chosen.code, tensors["x"].dtype, w.device)
        scale_table = chosen.scale_code and _table(chosen.scale_code, torch.float32, w.device)

        def scales_of(units: slice) -> Any:
            if chosen.block_units > 1:
                return tensors["w_scale"].repeat_interleave(chosen.block_units, 0)[units]
            scales = tensors["w_scale"][units]
            scales = _decoded(scales, scale_table, torch.float32) if chosen.scale_code else scales
            return scales * tensors["w_tensor_scale"] if chosen.has_tensor_scale else scales

        def product(x: Any) -> Any:
            if chosen.quantises_activations:
                quantised, x_scales = rounded(x, matrix.group)
                x = _dequantised(quantised, None, x_scales, matrix.group, x.dtype)
            y = x.new_empty(len(x), matrix.units)
            for units in spans(matrix.units, self._units_at_once):
                weights = dequantised(w[units], table, scales_of(units), matrix.group, x.dtype)
                torch.mm(x, weights.t(), out=y[:, units])
            return y

        return product


def _int8_product(matrix: Quantised, tensors: Tensors) -> Product:
    return lambda x: torch._weight_int8pack_mm(x, tensors["w"], tensors["w_scale"].view(-1))


def _int4_product(matrix: Quantised, tensors: Tensors) -> Product:
    w, group = tensors["w"], math.gcd(matrix.group, _INT4_GROUPS[-1])
    scales = tensors["w_scale"].repeat_interleave(matrix.group // group, 1).t()
    with_zeros = torch.stack([scales, torch.zeros_like(scales)], 2).contiguous()
    if w.device.type == "cpu":
        # It packs from a word a weight, so a vocabulary goes in parts, each a multiple of its blocks of units.
        parts = (torch.stack([part & 15, part >> 4], 2).flatten(1).int() for part in w.split(1024))
        packed = torch.cat([torch._convert_weight_to_int4pack_for_cpu(part, 1) for part in parts])
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, group, with_zeros)
    # There the first of a byte's weights is in its high bits.
    packed = torch._convert_weight_to_int4pack(w << 4 | w >> 4, math.gcd(matrix.features // 16, 8))
    return lambda x: torch._weight_int4pack_mm(x, packed, group, with_zeros)
