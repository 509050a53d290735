"""The shards compute what the whole model does."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from gpubench.llm.deployment import deploy
from gpubench.llm.shapes import load_shapes
from tests.configs import LLAMA, saved

transformers = pytest.importorskip("transformers", reason="needs torch and transformers")
import torch  # noqa: E402
from torch import distributed  # noqa: E402
from torch.nn import functional  # noqa: E402
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb  # noqa: E402

STEPS, RANKS = 6, 2


def logits_of(model, tokens, layers, group):
    """One rank's layers on its slices of a Llama's weights. Every size comes from the deployment."""
    rank = group.rank()
    ops, block = {draft.name: draft.op for draft in layers}, model.model.layers[0]
    attention, mlp, exchanges = ops["attention"], block.mlp, []

    def own(weights, count, axis=0):
        """A rank's rows, which are all of them where they are repeated."""
        return weights.narrow(axis, rank * count % weights.shape[axis], count)

    def summed(term):
        exchanges.append(term.shape)
        group.allreduce([term]).wait()
        return term

    rows = ops["embedding"].vocabulary
    is_own = (tokens // rows == rank)[:, None]
    x = summed(own(model.model.embed_tokens.weight, rows)[tokens % rows] * is_own)
    widths = [heads * attention.head_size for heads in (attention.heads, attention.key_heads, attention.key_heads)]
    qkv = torch.cat(
        [own(getattr(block.self_attn, f"{side}_proj").weight, n) for side, n in zip("qkv", widths, strict=True)]
    )
    assert qkv.shape == ops["qkv"].weight_shape
    projected = (block.input_layernorm(x) @ qkv.T).split(widths, -1)
    q, k, v = (one.view(1, STEPS, -1, attention.head_size).transpose(1, 2) for one in projected)
    q, k = apply_rotary_pos_emb(q, k, *model.model.rotary_emb(x, torch.arange(STEPS)[None]))
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=attention.causal, enable_gqa=True)
    x = x + summed(
        heads[0].transpose(0, 1).flatten(1) @ own(block.self_attn.o_proj.weight, ops["o"].weight_shape[1], 1).T
    )
    normed = block.post_attention_layernorm(x)
    gate, up = (normed @ own(one.weight, ops["gate_up"].units // 2).T for one in (mlp.gate_proj, mlp.up_proj))
    x = x + summed((functional.silu(gate) * up) @ own(mlp.down_proj.weight, ops["down"].weight_shape[1], 1).T)
    assert exchanges == [one.op.input.shape for one in layers if one.name == "all_reduce" for _ in range(one.repeat)]
    parts = [torch.empty(ops["all_gather"].features) for _ in range(RANKS)]
    group.allgather([parts], [model.model.norm(x)[-1] @ own(model.lm_head.weight, ops["head"].units).T]).wait()
    return torch.cat(parts)


@pytest.mark.usefixtures("workdir")
@pytest.mark.parametrize("key_heads", [2, 1])
def test_two_gloo_ranks_of_a_sharded_block_give_the_unsharded_logits(key_heads, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    path = saved(LLAMA | {"num_hidden_layers": 1, "num_key_value_heads": key_heads, "initializer_range": 0.2})
    layers = deploy(load_shapes(str(path), STEPS, 2), "float32", None, RANKS).prefill().layers
    torch.manual_seed(0)
    whole = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_json_file(path)).requires_grad_(False)
    tokens = torch.tensor([3, 49, 25, 24, 7, 30])

    def run(rank):
        group = distributed.ProcessGroupGloo(distributed.FileStore("meeting", RANKS), rank, RANKS, timedelta(minutes=1))
        return logits_of(whole, tokens, layers, group)

    with ThreadPoolExecutor(RANKS) as ranks:
        for logits in ranks.map(run, range(RANKS)):
            torch.testing.assert_close(logits, whole(tokens[None]).logits[0, -1])
