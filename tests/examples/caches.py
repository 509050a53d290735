"""What an inference engine runs: attention on paged, ragged and latent caches, cache writes, and residual norms."""

from gpubench.ops import Attention, CacheWrite, LayerNorm, RmsNorm, Vector
from tests.examples import sequences

EXAMPLES = {
    "paged-decode": Attention(
        input=sequences(1, 4 * 32), batch=3, heads=4, kv_heads=2, key_lengths=[290, 1, 47], page=16, sinks=True
    ),
    "latent-decode": Attention(
        input=sequences(2, 5 * 40), batch=2, heads=5, kv_heads=1, keys=75, page=7, causal=True,
        value_size=32, shared_values=True,
    ),
    "ragged-window": Attention(
        input=sequences(19, 2 * 12), batch=2, heads=2, keys=90, key_lengths={"min": 19, "max": 77}, causal=True,
        window=23, softcap=30, sinks=True,
    ),
    "capped-prefill": Attention(
        input=sequences(37, 2 * 48), batch=1, heads=2, kv_heads=1, causal=True, value_size=24, softcap=50
    ),
    "latent-write": CacheWrite(input=sequences(1, 3 * 72), batch=5, heads=3, kv_heads=1, keys=900, shared_values=True),
    "paged-write": CacheWrite(
        input=sequences(9, 4 * 20), batch=3, heads=4, kv_heads=2, value_size=7, key_lengths=[9, 70, 31], page=4
    ),
    "residual-layer-norm": LayerNorm(input=Vector(features=9001), batch=2, residual=True),
    "residual-rms-norm": RmsNorm(input=sequences(3, 200), batch=5, residual=True),
}  # fmt: skip


def attention(torch, op, q, k, v=None, table=None, key_lengths=None, sinks=None):
    """One sequence at a time, with the scores written out."""
    results = []
    for sample, queries in enumerate(q):
        count = op.key_count if key_lengths is None else int(key_lengths[sample])

        def in_order(cache, sample=sample, count=count):
            own = cache[sample] if table is None else torch.cat([cache[page] for page in table[sample]], 1)
            return own[:, :count].repeat_interleave(op.group, 0)

        keys = in_order(k)
        scores = queries @ keys.mT / op.head_size**0.5
        scores = (scores / op.softcap).tanh() * op.softcap if op.softcap else scores
        apart = torch.arange(count - op.steps, count)[:, None] - torch.arange(count)
        scores = scores.masked_fill((apart.abs() >= (op.window or 10**9)) | ((apart < 0) & op.causal), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, op.steps, 1)], -1)
        results.append(scores.softmax(-1)[..., :count] @ (keys[..., : op.value_features] if v is None else in_order(v)))
    return torch.stack(results)


def pytorch(torch, op, t):
    if isinstance(op, Attention):
        return attention(torch, op, **{name: t[name] for name in op.reads("forward")})
    if isinstance(op, CacheWrite):
        by_slot = t["k_cache"].transpose(1, 2)
        written = by_slot.flatten(0, 1).index_copy(0, t["slots"].flatten().long(), t["k"].flatten(0, 1))
        return written.view(by_slot.shape).transpose(1, 2)
    total = t["x"] + t["residual"]
    if isinstance(op, RmsNorm):
        return torch.nn.functional.rms_norm(total, t["w"].shape, t["w"], op.eps)
    return torch.nn.functional.layer_norm(total, t["w"].shape, t["w"], t["b"], op.eps)
