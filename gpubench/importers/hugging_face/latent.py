"""Keeps a latent cache latent, where transformers expands all of it into keys and values at every token."""

from itertools import takewhile

from gpubench.importers.flow import Flow
from gpubench.importers.graph import Node, Value
from gpubench.ops import Attention, CacheWrite, Dense, Matmul

ABSORBED = (
    "The cache stays latent, as engines keep it: decoding absorbs its up-projection into the queries and the output, "
    "so its FLOPs differ from transformers'."
)


def keep_latent(nodes: list[Node], decodes: bool) -> bool:
    """A latent cache is one that a dense layer reads on the way to attention. Says whether the model has one."""
    flow, has_one = Flow(nodes), False
    for write in (node for node in flow.nodes if isinstance(node.op, CacheWrite)):
        up = next((node for node in flow.readers[write] if isinstance(node.op, Dense)), None)
        attention = up and next((node for node in flow.downstream(up) if isinstance(node.op, Attention)), None)
        if up and attention and _fits(write, up, attention):
            has_one = True
            if decodes:
                copies = [node for one in (write, up) for node in flow.readers[one] if node.kind == "copy"]
                attention.absorb(copies)
                _absorb(nodes, write, up, attention)
            _share_values(write)
    return has_one


def _fits(write: Node, up: Node, attention: Node) -> bool:
    """transformers caches the latent vector as a key, and the turned part of every head's key as a value."""
    cache, dense, op = write.op, up.op, attention.op
    assert isinstance(cache, CacheWrite) and isinstance(dense, Dense) and isinstance(op, Attention)
    expanded = op.heads * (op.head_size - cache.value_features + op.value_features)
    return (cache.key_heads, dense.input_shape, dense.units) == (1, (cache.head_size,), expanded)


def _share_values(write: Node) -> None:
    cache = write.op
    assert isinstance(cache, CacheWrite)
    joined = {"input": cache.input.of(cache.token_elements), "value_size": cache.head_size, "shared_values": True}
    write.op = cache.model_copy(update=joined)


def _absorb(nodes: list[Node], write: Node, up: Node, attention: Node) -> None:
    """Each head's query goes into the latent space, attends there, and its result comes out again."""
    cache, op = write.op, attention.op
    assert isinstance(cache, CacheWrite) and isinstance(op, Attention)
    latent, turned, rows = cache.head_size, cache.value_features, op.batch * op.steps
    up.op = Matmul(m=rows, k=op.head_size - turned, n=latent, count=op.heads)
    within = {"input": op.input.of(op.heads * (latent + turned)), "value_size": latent}
    attention.op = op.model_copy(update=within | {"kv_heads": 1, "shared_values": True})
    result, attended = attention.output, Value((op.batch, op.heads, op.steps, latent), is_data=True)
    attention.output, attention.dtype, attended.producer = attended, result.dtype, attention
    out = Node("layer", up.label, f"{up.name}.values", [attended, *(one for one in up.inputs if one.weight)], result)
    out.op, up.name = Matmul(m=rows, k=latent, n=op.value_features, count=op.heads), f"{up.name}.keys"
    # The copy that lays the heads side by side now follows the last product.
    place = nodes.index(attention) + 1
    later = takewhile(lambda node: node.name == attention.name, nodes[place:])
    out.parts = [node for node in later if node in attention.parts]
    attention.parts = [node for node in attention.parts if node not in out.parts]
    nodes.insert(place, out)
