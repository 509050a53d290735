"""No right PyTorch function is refused in 16 bits, at the sizes at which the mutants are caught."""

import pytest

from gpubench.backends.kernel import Rounding
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench, Reference
from gpubench.measure.standard import Scrutiny
from gpubench.plugin.kernels import function_maker
from gpubench.suite import expand, load_suite
from tests.conftest import some

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def halves(x, w):
    return sum(left @ right for left, right in zip(x.chunk(2, -1), w.chunk(2, -2), strict=True))


def eight_parts(x, w):
    return sum(left @ right for left, right in zip(x.chunk(8, -1), w.chunk(8, -2), strict=True))


def rms_norm_as_llama_has_it(x, w, eps):
    wide = x.float()
    return w * (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def _seen(op):
    apart = torch.arange(op.key_count - op.steps, op.key_count)[:, None] - torch.arange(op.key_count)
    return (apart.abs() < (op.window or 10**9)) & ((apart >= 0) | (not op.causal))


def sdpa(q, k, v, op):
    return functional.scaled_dot_product_attention(q, k, v, _seen(op), enable_gqa=True)


def _scores(q, k, op):
    return q @ k.repeat_interleave(op.group, 1).mT * op.head_size**-0.5


def shares_in_16_bits(q, k, v, op):
    scores = _scores(q.float(), k.float(), op).masked_fill(~_seen(op), -1e30)
    return scores.softmax(-1).to(q.dtype) @ v.repeat_interleave(op.group, 1)


def scores_in_16_bits(q, k, v, op):
    shares = _scores(q, k, op).masked_fill(~_seen(op), -torch.inf).softmax(-1, dtype=torch.float32)
    return shares.to(q.dtype) @ v.repeat_interleave(op.group, 1)


def split_keys_merged_by_their_lse(q, k, v, op):
    scores, values = _scores(q.float(), k.float(), op).split(1000, -1), v.repeat_interleave(op.group, 1).split(1000, 2)
    parts = torch.stack([one.softmax(-1).to(q.dtype) @ own for one, own in zip(scores, values, strict=True)])
    lse = torch.stack([one.logsumexp(-1, keepdim=True) for one in scores])
    return ((lse - lse.logsumexp(0)).exp() * parts).sum(0).to(q.dtype)


def _recurrent(x, lengths, w_ih, w_hh, b_ih, b_hh, op):
    zeros = x.new_zeros(1, op.batch, op.units)
    state = (zeros, zeros) if op.name == "lstm" else zeros
    call = getattr(torch, "rnn_tanh" if op.name == "rnn" else op.name)
    return call(x, state, [w_ih, w_hh, b_ih, b_hh], True, 1, 0.0, True, False, False)[0]


DECODE = "attention batch=2 steps=1 features=256 heads=4 kv_heads=2 keys=4096 causal=true"
PREFILL = "attention batch=1 steps=300 features=256 heads=2 causal=true"
PRODUCT = "matmul m=16 n=16 k=28672"
ROWS = "batch=2 steps=16 features=4096"
IMAGES = "batch=4 channels=32 height=28 width=28"
RIGHT = {
    "halves": (PRODUCT, halves),
    "eight parts": (PRODUCT, eight_parts),
    "linear": ("dense batch=1100 features=1500 units=40", lambda x, w, b: functional.linear(x, w, b)),
    "relu": ("dense batch=40 features=1500 units=1100 relu=true", lambda x, w, b: functional.linear(x, w, b).relu()),
    "rms_norm": (f"rms_norm {ROWS}", lambda x, w, eps: functional.rms_norm(x, w.shape, w, eps)),
    "llama's rms_norm": (f"rms_norm {ROWS}", rms_norm_as_llama_has_it),
    "layer_norm": (f"layer_norm {ROWS}", lambda x, w, b, eps: functional.layer_norm(x, w.shape, w, b, eps)),
    "many rows": ("layer_norm batch=2048 features=64", lambda x, w, b: functional.layer_norm(x, w.shape, w, b)),
    "group_norm": (f"group_norm {IMAGES} groups=4", lambda x, w, b, groups: functional.group_norm(x, groups, w, b)),
    "batch_norm": (f"batch_norm {IMAGES}", lambda x, w, b: functional.batch_norm(x, None, None, w, b, True)),
    "softmax": ("softmax batch=8 features=32000", lambda x: x.softmax(-1)),
    "cross_entropy": (
        "softmax_loss batch=8 features=32000",
        lambda x, labels: functional.cross_entropy(x, labels.long(), reduction="none"),
    ),
    "embedding": (
        "embedding batch=8 steps=256 vocabulary=1000 units=64",
        lambda x, lengths, w: functional.embedding(x.long(), w),
    ),
    "mean": (f"avg_pool {IMAGES} kernel=28", lambda x: x.mean((2, 3), keepdim=True)),
    "lstm": ("lstm batch=4 steps=12 features=256 units=256", _recurrent),
    "gru": ("gru batch=4 steps=12 features=256 units=256", _recurrent),
    "sdpa, decoding": (DECODE, sdpa),
    "sdpa": (PREFILL, sdpa),
    "sdpa, windowed": (f"{PREFILL} window=70", sdpa),
    "shares in 16 bits, decoding": (DECODE, shares_in_16_bits),
    "shares in 16 bits": (PREFILL, shares_in_16_bits),
    "scores in 16 bits, decoding": (DECODE, scores_in_16_bits),
    "scores in 16 bits": (PREFILL, scores_in_16_bits),
    "split keys": (f"{DECODE} pass=forward", split_keys_merged_by_their_lse),
}


def checked(cpu, case, function):
    kernel = function_maker(function, name="mine")(case, cpu.info)
    return None if kernel.unsupported() else verify(Bench(cpu, kernel, Reference(case, whole_layer=True)), {})


def cases_of(spec, dtype):
    return [entry.case for entry in expand(load_suite(f"{spec} dtype={dtype}"))]


@pytest.mark.parametrize("dtype", ["bfloat16", some(False, "float16"), some(False, "float32")])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_function_passes(cpu, workdir, monkeypatch, request, name, dtype):
    if not request.config.getoption("--thorough"):
        monkeypatch.setattr("gpubench.measure.standard._OF_A_PLUGIN", Scrutiny(1, 1, 0, 0))
    spec, function = RIGHT[name]
    results = {case.pass_: found for case in cases_of(spec, dtype) if (found := checked(cpu, case, function))}
    failures = [f"{pass_}: {one.verdict.failure}" for pass_, one in results.items() if one.verdict.failure]
    assert not failures, failures
    assert results
    assert all(one.exact != "skipped" and one.rounding is not Rounding.INEXACT for one in results.values())
