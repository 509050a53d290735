"""Conv, dense and matmul through PyTorch, doing the same work as the other backends: bias, ReLU and mask included."""

from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.ops import Conv, Matmul
from gpubench.ops.weighted import Weighted


class TorchWeighted(TorchKernel):
    @property
    def op(self) -> Weighted:
        assert isinstance(self.case.op, Weighted)
        return self.case.op

    def space(self) -> dict[str, list[int]]:
        can_fuse = self.case.pass_ == "forward" and self.op.relu and self.op.bias
        return super().space() | ({"fused": [0, 1]} if can_fuse else {})

    def masked(self, inputs: Tensors) -> Any:
        return torch.ops.aten.threshold_backward(inputs["dy"], inputs["y"], 0) if self.op.relu else inputs["dy"]

    def rectified(self, y: Any) -> Any:
        return y.relu_() if self.op.relu else y


def lacks_16_bit_convolution(kernel: TorchKernel) -> str | None:
    dtype = kernel.case.dtype
    probe = {"float16": "_is_mkldnn_fp16_supported", "bfloat16": "_is_mkldnn_bf16_supported"}.get(dtype)
    if kernel.device.kind == "cpu" and probe and not getattr(torch.ops.mkldnn, probe)():
        return f"oneDNN has no {dtype} on this CPU, and PyTorch's fallback sums in 16 bits"
    return None


class TorchConv(TorchWeighted):
    def unsupported(self) -> str | None:
        return lacks_16_bit_convolution(self) or super().unsupported()

    def step(self, tile: Tile, inputs: Tensors) -> PassFunction:
        op = self.op
        assert isinstance(op, Conv)
        (top, bottom), (left, right) = op.padding
        # PyTorch pads both sides alike, so its users have to copy the image to pad one side more.
        padding = [min(top, bottom), min(left, right)]
        extra = (left - padding[1], right - padding[1], top - padding[0], bottom - padding[0])
        stride, dilation = list(op.stride), list(op.dilation)

        def padded() -> Any:
            return functional.pad(inputs["x"], extra) if any(extra) else inputs["x"]

        def forward() -> tuple[Any, ...]:
            x, w, b = padded(), inputs["w"], inputs.get("b")
            if not tile.get("fused"):
                return (self.rectified(functional.conv2d(x, w, b, stride, padding, dilation, op.groups)),)
            if self.device.kind == "cuda":
                return (torch.cudnn_convolution_relu(x, w, b, stride, padding, dilation, op.groups),)
            return (
                torch.ops.mkldnn._convolution_pointwise(x, w, b, padding, stride, dilation, op.groups, "relu", [], ""),
            )

        if self.case.pass_ == "forward":
            return forward

        def backward(x: Any, w: Any, wanted: list[bool]) -> Any:
            settings = [op.filters], stride, padding, dilation, False, [0, 0], op.groups
            return torch.ops.aten.convolution_backward(self.masked(inputs), x, w, *settings, wanted)

        def placeholder(shape: tuple[int, ...]) -> Any:
            """The operand that this pass does not read, of which PyTorch wants the shape and layout."""
            layout = torch.channels_last if tile["channels_last"] else torch.contiguous_format
            return inputs["dy"].new_zeros(shape).contiguous(memory_format=layout)

        if self.case.pass_ == "coefficient":
            w = placeholder(op.weight_shape)
            return lambda: backward(padded(), w, [False, True, op.bias])[1:]
        channels, height, width = op.input.shape
        x = placeholder((op.batch, channels, height + extra[2] + extra[3], width + extra[0] + extra[1]))
        image = (..., slice(extra[2], extra[2] + height), slice(extra[0], extra[0] + width))
        return lambda: (backward(x, inputs["w"], [True, False, False])[0][image],)


class TorchDense(TorchWeighted):
    def step(self, tile: Tile, inputs: Tensors) -> PassFunction:
        # Into an output that stays allocated, as a GPU's caching allocator would arrange and a CPU's does not.
        name, tensor = next(iter(self.case.outputs.items()))
        out = next(iter(inputs.values())).new_empty(tensor.shape).flatten(0, -2)
        inputs = {key: values.flatten(0, 1) if values.ndim == 3 else values for key, values in inputs.items()}

        def forward() -> tuple[Any, ...]:
            x, w = inputs["x"], inputs["w"].t()
            if tile.get("fused"):
                return (torch._addmm_activation(inputs["b"], x, w, out=out),)
            y = torch.addmm(inputs["b"], x, w, out=out) if self.op.bias else torch.mm(x, w, out=out)
            return (self.rectified(y),)

        def coefficient() -> tuple[Any, ...]:
            dy = self.masked(inputs)
            return torch.mm(dy.t(), inputs["x"], out=out), dy.sum(0, dtype=torch.float32) if self.op.bias else None

        def gradient() -> tuple[Any, ...]:
            return (torch.mm(self.masked(inputs), inputs["w"], out=out),)

        return {"y": forward, "dw": coefficient, "dx": gradient}[name]

    def export(self, name: str, result: Any) -> Any:
        return result.view(self.case.outputs[name].shape)


class TorchMatmul(TorchKernel):
    def step(self, tile: Tile, inputs: Tensors) -> PassFunction:
        assert isinstance(self.case.op, Matmul)
        op, names = self.case.op.as_forward(self.case.pass_)
        x, w = inputs[names["x"]], inputs[names["w"]]
        a, b = x.mT if op.transpose_a else x, w.mT if op.transpose_b else w
        out = a.new_empty(self.case.outputs[names["y"]].shape)
        return lambda: (torch.matmul(a, b, out=out),)
