"""Attention's counts and bounds."""

from pathlib import Path

import numpy as np
import pytest

from gpubench.measure.check import check
from gpubench.measure.data import data_for, real_inputs
from gpubench.ops import Attention, Case
from gpubench.ops.bounds import Bounds
from tests.examples import sequences, transformers


@pytest.mark.parametrize("name", [name for name in transformers.EXAMPLES if name.startswith("attention")])
def test_flops_count_the_pairs_that_the_mask_allows(name):
    op = transformers.EXAMPLES[name]
    apart = np.arange(op.key_count - op.steps, op.key_count)[:, None] - np.arange(op.key_count)
    pairs = ((np.abs(apart) < (op.window or 10**9)) & ((apart >= 0) | (not op.causal))).sum()
    assert op.flops("forward") == 4 * op.batch * op.heads * op.head_size * pairs == op.flops("gradient") / 2.5


@pytest.mark.parametrize("pass_", Attention.passes)
@pytest.mark.parametrize("shift", [(1, 0), (-1, 0), (0, 1), (0, -1)])
def test_in_bfloat16_a_mask_that_is_off_by_one_among_thousands_of_keys_is_caught(pass_, shift):
    class OffByOne(Attention):
        @property
        def reach(self):
            return tuple(np.add(super().reach, shift).tolist())

    op = Attention(input=sequences(4, 64), batch=1, heads=1, keys=4096, causal=True, window=3000)
    case, faulty, failures = Case(op, pass_, "bfloat16"), OffByOne(**vars(op)), []
    for hard in (one for one in op.hard_data(pass_, case.precision) if "edge" in one.name):
        inputs = real_inputs(case, hard=hard)
        outputs = faulty.reference(pass_, {name: inputs[name].astype(float) for name in case.inputs})
        outputs.pop("lse", None)
        failures.append(check(case, outputs, data_for(case, inputs), Bounds(hard.roundings * 2.0**-8)).failure)
    assert any(failures)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("heads = 5", "heads: 5 does not divide"),
        ("heads = 4\nkv_heads = 3", "kv_heads: 3"),
        ("heads = 4\nkeys = 7\ncausal = true", "keys: 7 are fewer"),
    ],
)
def test_a_bad_field_is_named_with_its_layer(cli, fields, message):
    Path("s.toml").write_text(
        f'batch = 1\n[[layer]]\nname = "a"\nop = "attention"\ninput = {{ steps = 8, features = 32 }}\n{fields}'
    )
    assert f"layer 'a': {message}" in cli("show", "s.toml", code=2).stderr
