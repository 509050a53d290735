"""Attention, norms, activations and what else today's models have."""

from gpubench.ops import (
    Activation,
    Add,
    Attention,
    BatchNorm,
    ConvTranspose,
    GroupNorm,
    LayerNorm,
    Multiply,
    RmsNorm,
    Rotary,
    Softmax,
    Vector,
)
from gpubench.ops.activation import FUNCTIONS
from tests.examples import image, sequences

_INPUTS = sequences(3, 16), Vector(features=38), image(6, 3, 5)
EXAMPLES = {
    "attention-causal": Attention(input=sequences(75, 128), batch=1, heads=2, causal=True),
    "attention-cross": Attention(input=sequences(19, 3 * 21), batch=2, heads=3, keys=7),
    "attention-decode": Attention(input=sequences(1, 6 * 40), batch=1, heads=6, kv_heads=2, keys=530, causal=True),
    "attention-window": Attention(
        input=sequences(50, 20), batch=1, heads=2, kv_heads=1, keys=141, causal=True, window=37
    ),
    "attention-band": Attention(input=sequences(36, 250), batch=1, heads=1, window=9),
    "layer-norm": LayerNorm(input=sequences(7, 200), batch=5),
    "layer-norm-odd": LayerNorm(input=Vector(features=9001), batch=3, bias=False, eps=1e-3),
    "rms-norm": RmsNorm(input=Vector(features=1024), batch=9),
    "group-norm": GroupNorm(input=image(12, 5, 8), batch=3, groups=4),
    "batch-norm": BatchNorm(input=image(3, 21, 20), batch=12, relu=True),
    "batch-norm-frozen": BatchNorm(input=Vector(features=7), batch=5, training=False),
    **{
        function: Activation(input=_INPUTS[at % 3], batch=7, function=function, gated=at % 2 == 0)
        for at, function in enumerate(FUNCTIONS)
    },
    "add": Add(input=image(3, 5, 7), batch=11),
    "multiply": Multiply(input=sequences(9, 40), batch=4),
    "softmax": Softmax(input=sequences(3, 77), batch=4),
    "softmax-long": Softmax(input=Vector(features=40000), batch=2),
    "rotary": Rotary(input=sequences(11, 3 * 24), batch=2, heads=3),
    "transposed": ConvTranspose(
        input=image(6, 4, 5),
        batch=8,
        filters=10,
        kernel=(4, 3),
        stride=2,
        padding=1,
        output_padding=(0, 1),
        groups=2,
        relu=True,
    ),
    "transposed-gaps": ConvTranspose(
        input=image(3, 5, 2), batch=1, filters=5, kernel=2, stride=3, padding=((1, 0), (0, 0))
    ),
}


def pytorch(torch, op, t):
    functional, x = torch.nn.functional, t.get("x")
    if isinstance(op, Attention):
        apart = torch.arange(op.key_count - op.steps, op.key_count)[:, None] - torch.arange(op.key_count)
        seen = (apart.abs() < (op.window or 10**9)) & ((apart >= 0) | (not op.causal))
        return functional.scaled_dot_product_attention(t["q"], t["k"], t["v"], seen, enable_gqa=True)
    if isinstance(op, Activation):
        name, options = ("gelu", {"approximate": "tanh"}) if op.function == "gelu_tanh" else (op.function, {})
        x, other = x.chunk(2, -1 if op.sequences else 1) if op.gated else (x, 1)
        return getattr(functional, name)(x, **options) * other
    if isinstance(op, Rotary):
        heads = x.unflatten(-1, (op.heads, -1))
        cos, sin = (t[name].repeat(1, 2)[:, None, None] for name in ("cos", "sin"))
        return (heads * cos + torch.cat([-heads[..., op.pairs :], heads[..., : op.pairs]], -1) * sin).flatten(-2)
    if isinstance(op, ConvTranspose):
        y = functional.conv_transpose2d(x, t["w"], t["b"], op.stride, 0, op.output_padding, op.groups, op.dilation)
        y = functional.pad(y, [-side for side in (*op.padding[1], *op.padding[0])])
    elif isinstance(op, BatchNorm):
        running = (t[name].detach() if name in t else None for name in ("running_mean", "running_variance"))
        y = functional.batch_norm(x, *running, t["w"], t["b"], op.training, eps=op.eps)
    else:
        return {
            "layer_norm": lambda: functional.layer_norm(x, t["w"].shape, t["w"], t.get("b"), op.eps),
            "rms_norm": lambda: functional.rms_norm(x, t["w"].shape, t["w"], op.eps),
            "group_norm": lambda: functional.group_norm(x, op.groups, t["w"], t["b"], op.eps),
            "add": lambda: x + t["w"],
            "multiply": lambda: x * t["w"],
            "softmax": lambda: x.softmax(-1),
        }[op.name]()
    return y.relu() if op.relu else y
