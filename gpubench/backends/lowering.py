"""Writes each pass of conv, dense and matmul as a Product, over tensors in the batch-last layout."""

import math
from functools import singledispatch

from gpubench.backends.product import Axis, Operand, Product, Step, View, ceil_div
from gpubench.ops import Conv, Dense, Image, Matmul, Op
from gpubench.ops.window import NO_PADDING, Slide


@singledispatch
def lower(op: Op, pass_: str, turned: tuple[str, ...] = ()) -> Product:
    """One pass of an op as a Product. Those of x and dy named in `turned` are read as [row, column, image, channel]."""
    raise TypeError(f"{op.name} is not a matrix product")


@lower.register
def _matmul(op: Matmul, pass_: str, turned: tuple[str, ...] = ()) -> Product:
    def matrix(name: str, size: int, index: int, depth: int) -> Operand:
        return Operand(names[name], View(1, 1, 0, 0, 0, 0, Step(inner=size), Step(inner=index), Step(inner=depth)))

    op, names = op.as_forward(pass_)
    return Product(
        problems=Axis(inner=op.count),
        rows=Axis(inner=op.m),
        columns=Axis(inner=op.n),
        depth=Axis(inner=op.k),
        left=matrix("x", op.m * op.k, *((1, op.m) if op.transpose_a else (op.k, 1))),
        right=matrix("w", op.k * op.n, *((op.k, 1) if op.transpose_b else (1, op.n))),
        out=matrix("y", op.m * op.n, 1, op.n),
    )


@lower.register
def _dense(op: Dense, pass_: str, turned: tuple[str, ...] = ()) -> Product:
    pixel = Image(channels=op.input_shape[0], height=1, width=1)
    conv = Conv(input=pixel, batch=op.rows, filters=op.units, kernel=(1, 1), bias=op.bias, relu=op.relu)
    return lower(conv, pass_, turned)


def lower_batch_first(op: Dense, pass_: str) -> Product:
    """A dense layer in PyTorch's layout, in which the forward pass's operands are contiguous along the depth."""
    (units, features), rows = op.weight_shape, op.rows
    plain = Matmul(m=rows, n=units, k=features, transpose_b=True)
    product = lower(plain, pass_)
    if pass_ != "forward":
        return product
    # With a row for each unit, as a bias needs.
    out = Operand("y", product.out.view.transposed())
    sides = Axis(), product.columns, product.rows, product.depth, product.right, product.left
    return Product(*sides, out, bias="b" if op.bias else None, relu=op.relu)


@lower.register
def _conv(op: Conv, pass_: str, turned: tuple[str, ...] = ()) -> Product:
    if op.kernel == op.stride == (1, 1) and op.padding == NO_PADDING:
        # Pixels are then just more images, which makes long contiguous runs even at batch 1.
        pixel = Image(channels=op.input.channels, height=1, width=1)
        op = op.model_copy(update={"input": pixel, "batch": op.batch * op.input.height * op.input.width})
    if pass_ == "gradient":
        return _gradient(op, "dy" in turned)
    down, across = op.slides
    channels, filters = op.input.channels // op.groups, op.filters // op.groups
    groups, taps, positions = (
        Axis(inner=op.groups),
        Axis(*op.kernel, channels),
        Axis(down.outputs, across.outputs, op.batch),
    )
    x = _activation(
        op, op.input, (-down.before, -across.before), pixel=op.stride, tap=op.dilation, turned="x" in turned
    )
    y, w = _activation(op, op.output, turned="dy" in turned and pass_ == "coefficient"), _weights(op)
    if pass_ == "forward":
        operands = Operand("w", w), Operand("x", x), Operand("y", y)
        return Product(
            groups, Axis(inner=filters), positions, taps, *operands, bias="b" if op.bias else None, relu=op.relu
        )
    operands = Operand("x", x.transposed()), Operand("dy", y.transposed()), Operand("dw", w)
    mask, sums = "y" if op.relu else None, "db" if op.bias else None
    return Product(groups, taps, Axis(inner=filters), positions, *operands, mask=mask, sums=sums)


def _activation(
    op: Conv,
    image: Image,
    origin: tuple[int, ...] = (0, 0),
    pixel: tuple[int, ...] = (1, 1),
    tap: tuple[int, ...] = (0, 0),
    phase: tuple[int, ...] = (0, 0),
    turned: bool = False,
) -> View:
    """An activation indexed by position, whose depth is taps and a group's channels."""
    channel, each = (1, image.channels) if turned else (image.height * image.width * op.batch, 1)
    problem, column = Step(phase[0], phase[1], image.channels // op.groups * channel), op.batch * each
    steps = problem, Step(pixel[0], pixel[1], each), Step(tap[0], tap[1], channel)
    return View(image.height, image.width, image.width * column, column, origin[0], origin[1], *steps)


def _weights(op: Conv) -> View:
    """The weights indexed by a group's filters, whose depth is taps and channels."""
    tap = op.input.channels // op.groups * op.filters
    steps = Step(inner=op.filters // op.groups), Step(inner=1), Step(1, 1, op.filters)
    return View(*op.kernel, op.kernel[1] * tap, tap, 0, 0, *steps)


def _phases(slide: Slide) -> tuple[int, int, int, int, int]:
    """Along one axis: the phases, the most taps in one, the outputs between those taps, and the cells' first and count.

    Tap `phase + j * phases` of output `cell - j * back` reads input `cell * stride + phase * dilation - before`
    whatever j is, so each (phase, cell) is one input pixel with exactly the taps that reach it.
    """
    common = math.gcd(slide.stride, slide.dilation)
    phases, back = slide.stride // common, slide.dilation // common
    first = ceil_div(slide.before - (phases - 1) * slide.dilation, slide.stride)
    last = (slide.size - 1 + slide.before) // slide.stride
    return phases, ceil_div(slide.kernel, phases), back, first, max(1, last - first + 1)


def _gradient(op: Conv, turned: bool) -> Product:
    phases, taps, back, first, cells = zip(*map(_phases, op.slides), strict=True)
    origin = tuple(cell * slide.stride - slide.before for cell, slide in zip(first, op.slides, strict=True))
    channels, filters = op.input.channels // op.groups, op.filters // op.groups
    steps = Step(1, 1, filters), Step(inner=op.filters), Step(phases[0], phases[1], 1)
    return Product(
        problems=Axis(phases[0], phases[1], op.groups),
        rows=Axis(inner=channels),
        columns=Axis(cells[0], cells[1], op.batch),
        depth=Axis(taps[0], taps[1], filters),
        left=Operand("w", _weights(op)._replace(problem=steps[0], index=steps[1], depth=steps[2])),
        right=Operand("dy", _activation(op, op.output, first, tap=(-back[0], -back[1]), turned=turned)),
        out=Operand("dx", _activation(op, op.input, origin, pixel=op.stride, phase=op.dilation)),
        mask="y" if op.relu else None,
        phased=phases != (1, 1),
        sparse_out=phases != op.stride,
    )
