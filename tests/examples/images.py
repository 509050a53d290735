"""Convolutions, pools and plain products."""

from gpubench.ops import AvgPool, Conv, Dense, Lrn, Matmul, MaxPool, Vector
from tests.examples import image

EXAMPLES = {
    "conv-vectors": Conv(input=image(32, 5, 4), batch=16, filters=64, kernel=3, padding=1, relu=True),
    "conv-strided": Conv(
        input=image(6, 11, 8), batch=8, filters=20, kernel=(5, 3), stride=2, padding=1, groups=2, relu=True
    ),
    "conv-batch-1": Conv(
        input=image(3, 9, 23), batch=1, filters=7, kernel=(2, 5), padding=((0, 2), (3, 1)), bias=False
    ),
    "conv-depthwise": Conv(
        input=image(5, 7, 9), batch=3, filters=10, kernel=3, stride=(1, 3), dilation=2, groups=5, padding=2
    ),
    "depthwise-halved": Conv(
        input=image(6, 21, 37), batch=1, filters=6, kernel=3, stride=2, padding=1, groups=6, relu=True
    ),
    "depthwise-dilated": Conv(input=image(2, 26, 26), batch=20, filters=2, kernel=3, dilation=12, groups=2),
    "groups-of-4": Conv(input=image(8, 9, 6), batch=16, filters=8, kernel=(3, 5), padding=1, groups=2, bias=False),
    "conv-batch-7": Conv(input=image(16, 5, 7), batch=7, filters=24, kernel=3, padding=1, relu=True),
    "conv-stem": Conv(input=image(3, 12, 70), batch=1, filters=16, kernel=3, stride=2, padding=1, relu=True),
    "conv-gaps": Conv(input=image(4, 9, 10), batch=2, filters=6, kernel=(1, 3), stride=(3, 4), dilation=2, relu=True),
    "conv-1x1": Conv(input=image(12, 4, 6), batch=1, filters=20, kernel=1, relu=True),
    "dense-deep": Dense(input=Vector(features=1031), batch=5, units=37, relu=True),
    "decode-nt": Matmul(m=11, n=70, k=1048, transpose_b=True),
    "decode-nn": Matmul(m=1, n=136, k=333, count=3),
    "matmul-nn": Matmul(m=35, n=72, k=40, count=2),
    "matmul-tt": Matmul(m=24, n=19, k=300, transpose_a=True, transpose_b=True),
    "max-overlap": MaxPool(input=image(3, 9, 12), batch=24, kernel=3, stride=2, padding=1, ceil_mode=True),
    "max-wide": MaxPool(input=image(2, 17, 19), batch=9, kernel=(16, 17), stride=1),
    "avg-uneven": AvgPool(
        input=image(3, 10, 7), batch=20, kernel=(2, 3), stride=(3, 1), padding=((1, 0), (0, 2)), ceil_mode=True
    ),
    "avg-whole": AvgPool(input=image(9, 3, 7), batch=1, kernel=(3, 7)),
    "avg-whole-3": AvgPool(input=image(9, 5, 2), batch=3, kernel=(5, 2)),
    "avg-batch-1": AvgPool(input=image(3, 9, 21), batch=1, kernel=3, stride=2, padding=1),
    "max-batch-1": MaxPool(input=image(3, 9, 21), batch=1, kernel=3, stride=2, padding=1),
    "lrn-even": Lrn(input=image(22, 3, 4), batch=6, size=4, groups=2, beta=0.6, k=2.0),
    "lrn-wide": Lrn(input=image(3, 5, 3), batch=1, size=7),
}


def pytorch(torch, op, t):
    functional = torch.nn.functional
    if isinstance(op, Matmul):
        return (t["x"].mT if op.transpose_a else t["x"]) @ (t["w"].mT if op.transpose_b else t["w"])
    if isinstance(op, Lrn):
        parts = t["x"].chunk(op.groups, 1)
        return torch.cat([functional.local_response_norm(part, op.size, op.alpha, op.beta, op.k) for part in parts], 1)
    if isinstance(op, Dense):
        y = functional.linear(t["x"], t["w"], t.get("b"))
    elif isinstance(op, Conv):
        padded = functional.pad(t["x"], (*op.padding[1], *op.padding[0]))
        y = functional.conv2d(padded, t["w"], t.get("b"), op.stride, 0, op.dilation, op.groups)
    else:
        window = op.kernel, op.stride, (op.padding[0][0], op.padding[1][0])
        if isinstance(op, MaxPool):
            return functional.max_pool2d(t["x"], *window, ceil_mode=op.ceil_mode)
        return functional.avg_pool2d(t["x"], *window, op.ceil_mode, count_include_pad=False)
    return y.relu() if op.relu else y
