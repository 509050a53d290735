"""One device's share of a part."""

from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from gpubench.llm.parts import Cut, Part
from gpubench.llm.splitting import is_whole
from gpubench.ops import Attention, CacheWrite, Conv, Dense, Embedding, Matmul, Moe, Norm, Op, Rotary, Sequences
from gpubench.ops.collectives import FEWEST_RANKS, AllReduce, Collective
from gpubench.ops.shaped import Shaped, with_features
from gpubench.suite.schema import validate


def shard(parts: list[Part], gpus: int, tokens: int) -> list[Part]:
    """Of a step of so many tokens a sequence. ValueError names the size that `gpus` does not divide."""
    if gpus == 1:
        return [part for part in parts if not isinstance(part.op, Collective)]
    for cut in sorted({cut for part in parts for cut in part.cuts}, key=lambda cut: (cut.what, cut.count)):
        _pieces(cut, gpus)
    return [_share_of(one, gpus, tokens) for part in parts for one in (part, *_exchange_in(part, tokens))]


def _exchange_in(part: Part, tokens: int) -> list[Part]:
    """A norm over all the heads at once needs each token's sum of squares from the other devices."""
    if not (isinstance(part.op, Norm) and not is_whole(part.cuts) and part.op.input.shape[0] == tokens):
        return []
    sums = AllReduce(batch=1, input=Sequences(steps=tokens, features=1), ranks=FEWEST_RANKS)
    return [Part(name=f"{part.name}_all_reduce", op=sums, repeat=part.repeat)]


def _pieces(cut: Cut, gpus: int) -> int:
    """Into how many it is cut. Where there are more devices than heads of keys, several hold the same one."""
    if cut.what == "heads of keys" and gpus % cut.count == 0:
        return cut.count
    if cut.count % gpus and cut.what != "vocabulary":
        raise ValueError(f"{gpus} does not divide the {cut.count:,} {cut.what}")
    return gpus


def _width(cut: Cut, gpus: int) -> Fraction:
    """A vocabulary is padded until it divides."""
    return Fraction(-(-cut.width // gpus)) if cut.what == "vocabulary" else Fraction(cut.width, _pieces(cut, gpus))


def _share_of(part: Part, gpus: int, tokens: int) -> Part:
    op = part.op.model_copy(update={"ranks": gpus}) if isinstance(part.op, Collective) else part.op
    if not part.cuts:
        return replace(part, op=op)
    share = Fraction(sum(_width(cut, gpus) for cut in part.cuts), sum(cut.width for cut in part.cuts))
    return replace(
        part,
        op=op and validate(type(op), vars(op) | _fields(part, op, share, gpus, tokens)),
        omission=part.omission and part.omission.scaled(float(share)),
        state=round(part.state * share),
        wide_state=round(part.wide_state * share),
    )


def _fields(part: Part, op: Op, share: Fraction, gpus: int, tokens: int) -> dict[str, Any]:
    """Those that differ on one device."""

    def cut(size: int) -> int:
        if (size * share).denominator > 1:
            raise ValueError(f"{gpus} does not divide a size of {size:,} in {part.name}")
        return int(size * share)

    if isinstance(op, Matmul):
        return {"count": cut(op.count)}
    source = vars(op)["input"]
    if isinstance(op, Embedding):
        return {"input": source.model_copy(update={"vocabulary": cut(op.vocabulary)})}
    if isinstance(op, Dense | Moe) and not part.sums:
        return {"units": cut(op.units)}
    if isinstance(op, Shaped) and op.sequences and op.sequences.steps > tokens:  # it has a row for each head
        return {"input": source.model_copy(update={"steps": cut(source.steps)})}
    fields: dict[str, Any] = {"input": with_features(source, cut(source.shape[-1 if op.sequences else 0]))}
    if isinstance(op, Attention | CacheWrite | Rotary):
        fields["heads"] = cut(op.heads)
    if isinstance(op, Attention):
        key_heads = op.key_heads // _pieces(Cut("heads of keys", op.key_heads, 1), gpus)
        fields["kv_heads"] = None if key_heads == fields["heads"] else key_heads
    if isinstance(op, Conv):
        fields |= {"filters": cut(op.filters), "groups": cut(op.groups)}
    return fields
