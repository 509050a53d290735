"""PyTorch's forms of attention on a cache, and users' functions for what an inference engine runs."""

from types import SimpleNamespace

import pytest

from gpubench.backends import kernel_for
from gpubench.devices import DeviceInfo
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench, Reference
from gpubench.measure.data import real_inputs
from gpubench.measure.standard import Scrutiny
from gpubench.ops import Attention, Case
from gpubench.plugin.kernels import function_maker
from tests.backends.test_torch_forms import H100, compiler, possible  # noqa: F401
from tests.conftest import some
from tests.examples import caches, sequences
from tests.shapes import assert_right, cases

torch = pytest.importorskip("torch")


def attention(steps, size=16, **fields):
    return Attention(input=sequences(steps, 4 * size), batch=2, heads=4, kv_heads=2, **fields)


FORMS = {name: op for name, op in caches.EXAMPLES.items() if op.name == "attention"} | {
    "paged prefill": attention(21, page=8, causal=True),
    "a window on ragged pages": attention(3, key_lengths=[70, 45], page=8, causal=True, window=20),
    "narrow values": attention(20, value_size=8, causal=True),
    "wide values": attention(2, keys=9, value_size=24),
    "long pages": attention(2, key_lengths=[300, 20], page=256, causal=True, sinks=True),
    "a ragged band": attention(5, key_lengths=[30, 5], window=4),
}


@pytest.mark.parametrize("dtype", ["float32", some(False, "bfloat16"), some(False, "float16")])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_is_right(cpu, name, dtype):
    for case in cases(FORMS[name], dtype):
        kernel = kernel_for("torch", case, cpu.info)
        assert kernel.default_tile({}) in possible(kernel)
        for tile in possible(kernel):
            assert_right(cpu, kernel, tile)


@pytest.mark.parametrize("name", [name for name in FORMS if name not in caches.EXAMPLES])
def test_the_cpus_kernel_is_right_on_them_too(cpu, name):
    for case in cases(FORMS[name]):
        kernel = kernel_for("cpu", case, cpu.info)
        assert_right(cpu, kernel, kernel.default_tile({}))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("op", "tile"),
    [
        (attention(9, 32, key_lengths=[200, 45], page=8, causal=True, window=70, softcap=20), {"form": 3, "each": 0}),
        (caches.EXAMPLES["latent-write"], {"compiled": 1}),
        (caches.EXAMPLES["residual-layer-norm"], {"compiled": 1}),
    ],
)
def test_the_compiled_forms_are_right(cpu, compiler, op, tile):  # noqa: F811
    kernel = kernel_for("torch", Case(op, "forward"), cpu.info)
    assert tile in possible(kernel)
    assert_right(cpu, kernel, tile)


def varlen_attn(q, k, v, starts_q, starts_k, most_q, most_k, *, window_size, seqused_k, block_table=None, **others):
    """A model of the flash kernel, from PyTorch's account of it. The real one needs a GPU."""
    assert block_table is None or (k.shape[1] % 256 == 0 and block_table.dtype == torch.int32)
    assert {one.dtype for one in (starts_q, starts_k, seqused_k)} == {torch.int32} and seqused_k.max() <= most_k
    left, right = (side if side >= 0 else 10**9 for side in window_size)
    results, sums = [], []
    for number, count in enumerate(seqused_k.tolist()):
        keys, values = (
            (one[starts_k[number] :] if block_table is None else one[block_table[number]].flatten(0, 1))[:count, 0]
            for one in (k, v)
        )
        scores = q[starts_q[number] : starts_q[number + 1]].transpose(0, 1) @ keys.T / q.shape[-1] ** 0.5
        ahead = torch.arange(count) - torch.arange(count - most_q, count)[:, None]
        scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
        results.append((scores.softmax(-1) @ values).transpose(0, 1))
        sums.append(scores.logsumexp(-1))
    return torch.cat(results), torch.cat(sums, 1)


@pytest.mark.parametrize("name", ["paged-decode", "a window on ragged pages", "long pages", "a ragged band"])
def test_varlen_attn_gets_the_cache_as_it_documents(monkeypatch, name):
    monkeypatch.setattr(pytest.importorskip("torch.nn.attention.varlen"), "varlen_attn", varlen_attn)
    op, tile = FORMS[name], {"form": 2, "each": 0}
    kernel, inputs = kernel_for("torch", Case(op, "forward", "bfloat16"), H100), real_inputs(Case(op, "forward"))
    assert tile in possible(kernel)
    y = kernel.call(tile, {name: torch.tensor(values) for name, values in inputs.items()})()
    torch.testing.assert_close(y, torch.tensor(op.reference("forward", inputs)["y"]))
    assert any("gathering" in note for note in kernel.notes()) == (op.page in (8, 16))


def test_the_notes_say_what_stands_in_for_a_fused_kernel():
    case = Case(FORMS["capped-prefill"], "forward", "bfloat16")
    (note,) = kernel_for("torch", case, H100).notes()
    assert note.startswith("SDPA has no soft cap, so PyTorch runs the formula unfused (form=1)")


@pytest.fixture
def failure_of(cpu, monkeypatch):
    """A user's function in bfloat16, on fewer sets of each kind of data than it would get."""
    monkeypatch.setattr("gpubench.measure.standard._OF_A_PLUGIN", Scrutiny(1, 1, 0, 0))

    def failure(function, op):
        kernel = function_maker(function, name="mine")(Case(op, "forward", "bfloat16"), cpu.info)
        assert kernel.unsupported() is None
        return verify(Bench(cpu, kernel, Reference(kernel.case, True)), {}).verdict.failure

    return failure


def written_out(change):
    """A user's function that rounds every step to its dtype, with some of its arguments changed."""

    def function(op, q, k, v=None, table=None, key_lengths=None, sinks=None):
        given = {"op": op, "q": q, "k": k, "v": v, "table": table, "key_lengths": key_lengths, "sinks": sinks}
        return caches.attention(torch, **given | change(**given))

    return function


def with_fields(**fields):
    return lambda op, **given: {"op": op.model_copy(update=fields)}


DECODING = Attention(
    input=sequences(1, 4 * 128), batch=2, heads=4, kv_heads=1, key_lengths=[2000, 777], page=16, softcap=50, sinks=True
)
FAULTS = {
    "no cap": with_fields(softcap=None),
    "another model's cap": with_fields(softcap=30),
    "no sinks": lambda **given: {"sinks": None},
    "a neighbour's sink": lambda sinks, **given: {"sinks": sinks.roll(1)},
    "a key too few": lambda key_lengths, **given: {"key_lengths": key_lengths - 1},
    "a key too many": lambda key_lengths, **given: {"key_lengths": (key_lengths + 1).clamp(max=2000)},
    "the suite's lengths": lambda **given: {"key_lengths": DECODING.key_counts},
    "the first table": lambda **given: {"table": DECODING.shuffled_table(0)},
    "a page twice": lambda table, **given: {"table": torch.cat([table[:, 1:2], table[:, 1:]], 1)},
}


def test_a_function_that_rounds_every_step_passes_at_a_models_size(failure_of):
    assert failure_of(written_out(lambda **given: {}), DECODING) is None


def test_transformers_own_sinks_pass_where_a_query_has_few_keys(failure_of):
    attend = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss").eager_attention_forward

    def eager(q, k, v, sinks):
        module = SimpleNamespace(num_key_value_groups=8, sinks=sinks, training=False)
        return attend(module, q, k, v, None, scaling=1 / 8)[0].transpose(1, 2)

    assert failure_of(eager, Attention(input=sequences(1, 4096), batch=32, heads=64, kv_heads=8, sinks=True)) is None


@pytest.mark.parametrize("fault", FAULTS)
def test_in_bfloat16_a_fault_that_touches_one_key_in_thousands_is_caught(failure_of, fault):
    assert failure_of(written_out(FAULTS[fault]), DECODING)


def test_functions_write_a_cache_and_add_a_residual(failure_of):
    def write(k, v, k_cache, v_cache, slots):
        pages, offsets = slots // k_cache.shape[2], slots % k_cache.shape[2]
        k_cache[pages, :, offsets], v_cache[pages, :, offsets] = k, v

    def add_and_normalise(x, residual, w, eps):
        return torch.nn.functional.rms_norm(x + residual, w.shape, w, eps), x + residual

    assert failure_of(write, caches.EXAMPLES["paged-write"]) is None
    assert failure_of(add_and_normalise, caches.EXAMPLES["residual-rms-norm"]) is None


def test_no_kernel_runs_a_form_that_it_does_not_know(cpu):
    capped = Case(FORMS["capped-prefill"], "forward")
    assert "no parameter called softcap" in function_maker(lambda q, k, v, causal: q)(capped, cpu.info).unsupported()
    assert not function_maker(lambda q, k, v, softcap: q)(capped, cpu.info).unsupported()
    pytest.importorskip("cupy")
    gpu = DeviceInfo(kind="cuda", name="any", architecture="sm_80", shared_bytes_per_block=166_912)
    assert "with softcap or value_size" in kernel_for("cupy", capped, gpu).unsupported()
