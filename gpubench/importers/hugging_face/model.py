"""Reads steps of the model that transformers builds from a config."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpubench.backends.torch.modules import Model
from gpubench.importers.found import Found
from gpubench.importers.hugging_face.building import Built, build, offline
from gpubench.importers.hugging_face.engine import join_cache_writes, join_scans
from gpubench.importers.hugging_face.inputs import cache_windows, inputs_of
from gpubench.importers.hugging_face.latent import ABSORBED, keep_latent
from gpubench.importers.hugging_face.reader import Table
from gpubench.importers.hugging_face.step import Step
from gpubench.importers.pytorch.calls import memory_of
from gpubench.importers.pytorch.meta import MetaDevice
from gpubench.importers.pytorch.model import explaining, recognised, traced_passes
from gpubench.importers.pytorch.tracer import Trace, trace
from gpubench.importers.tally import tally
from gpubench.ops import Attention, Dense
from gpubench.suite.writer import Draft


def read_steps(table: Table, steps: Sequence[Step]) -> list[Found]:
    meta = MetaDevice()
    with offline():
        with meta.running():
            built = build(table)
        return [_read(built, step, meta) for step in steps]


def _read(built: Built, step: Step, meta: MetaDevice) -> Found:
    trains = step.mode == "training"
    built.model.train(trains)
    kind = type(built.model).__name__
    with explaining(f"preparing a step of {kind}"), meta.running():
        inputs = inputs_of(built, step)
    name, first = next(iter(inputs.items()))
    given = f"{name} of {' x '.join(map(str, first.shape))}"
    with explaining(f"running {kind} on {given}"):
        traced = trace(Model(built.model, (), inputs, trains), meta)
    join_scans(traced.nodes, built.model)
    join_cache_writes(traced.nodes, traced.batch)
    found = recognised(traced, _parameters(built, traced), skips_idle_experts=True)
    if keep_latent(traced.nodes, step.mode == "decode") and step.mode == "decode":
        found.note(ABSORBED)
    tally(traced.nodes, found, traced_passes)
    found.layers = [_settled(draft, built, step) for draft in found.layers]
    found.fallback_dtype = None if built.dtype == "float32" else "float32"
    found.notes[:0], found.inputs = built.notes, given
    found.cache_windows = cache_windows(built) if step.mode == "decode" else {}
    if "encoder_hidden_states" in inputs:
        found.note("Its cross-attention was given an encoder's output of as many steps as it has tokens.")
    if step.mode == "decode" and any(isinstance(one.op, Dense) and one.op.rows > step.batch for one in found.layers):
        found.note("transformers projects this model's whole cache at every token, which an engine does not.")
    return found


def _parameters(built: Built, traced: Trace) -> list[Any]:
    if not built.has_idle_parts:
        return list(built.model.parameters())
    read = {one.weight.memory for node in traced.nodes for one in node.inputs if one.weight}
    return [one for one in built.model.parameters() if id(memory_of(one)) in read]


def _settled(draft: Draft, built: Built, step: Step) -> Draft:
    """In the config's dtype. A new token comes after all of its keys, so it is causal though its mask hides none."""
    is_decoding = step.mode == "decode" and isinstance(draft.op, Attention) and draft.op.steps == 1
    return replace(
        draft, dtype=built.dtype, op=draft.op.model_copy(update={"causal": True}) if is_decoding else draft.op
    )
