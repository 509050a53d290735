"""The gates of one recurrent step, for a vector of sequences or of units. ops/recurrent.py has the mathematics.

`here` is (the offset in a sequence tensor of the layer's width, the offset of the first gate, how many lanes exist).
`s.gap` leads from one gate to the next.
`live` is positive for a sequence that has this step.
"""

from typing import Any

from gpubench.backends.cpu.elementary import sigmoid, tanh
from gpubench.backends.cpu.simd import floats, load, load_some, splat, store, store_some, where_greater
from gpubench.backends.cpu.tasks import inline

LSTM, GRU = 4, 3  # by their gates


@inline
def kept(live: Any, value: Any) -> Any:
    return where_greater(live, splat(0), value, splat(0))


@inline
def advance(s: Any, here: Any, live: Any, hidden: Any, pitch: int, output: Any, carry: Any, is_first: bool) -> Any:
    """Gives the step's output. `hidden` has a row for each gate, `pitch` apart; `output` is the step before's."""
    at, gate, lanes = here
    gates, gap = floats(s.gates), s.gap
    first = load_some(gates, gate, lanes) + load(hidden, 0)
    if s.kind == LSTM:
        i = kept(live, sigmoid(first))
        f = kept(live, sigmoid(load_some(gates, gate + gap, lanes) + load(hidden, pitch)))
        g = kept(live, tanh(load_some(gates, gate + 2 * gap, lanes) + load(hidden, 2 * pitch)))
        o = kept(live, sigmoid(load_some(gates, gate + 3 * gap, lanes) + load(hidden, 3 * pitch)))
        cell = i * g if is_first else f * load(carry, 0) + i * g
        store(carry, 0, cell)
        store_some(gates, gate, i, lanes)
        store_some(gates, gate + gap, f, lanes)
        store_some(gates, gate + 2 * gap, g, lanes)
        store_some(gates, gate + 3 * gap, o, lanes)
        store_some(floats(s.cells), at, cell, lanes)
        return o * tanh(cell)
    if s.kind == GRU:
        r, term = kept(live, sigmoid(first)), kept(live, load(hidden, 2 * pitch))
        z = kept(live, sigmoid(load_some(gates, gate + gap, lanes) + load(hidden, pitch)))
        n = kept(live, tanh(load_some(gates, gate + 2 * gap, lanes) + r * term))
        store_some(gates, gate, r, lanes)
        store_some(gates, gate + gap, z, lanes)
        store_some(gates, gate + 2 * gap, n, lanes)
        store_some(floats(s.cells), at, term, lanes)
        return n + z * (output - n)
    result = kept(live, tanh(first))
    store_some(gates, gate, result, lanes)
    return result


@inline
def retreat(
    s: Any, here: Any, live: Any, dh: Any, earlier: int, carry: Any, is_first: bool, panel: Any, pitch: int
) -> None:
    """Writes the gates' gradients, and the hidden side's also to `panel`, a gate every `pitch`.

    `earlier` leads to the step before in the forward pass's order, and is 0 if there is none.
    """
    at, gate, lanes = here
    gates, dgates, gap, one = floats(s.gates), floats(s.dgates), s.gap, splat(1)
    carried, first = splat(0) if is_first else load(carry, 0), load_some(gates, gate, lanes)
    if s.kind == LSTM:
        i, f, dh = first, load_some(gates, gate + gap, lanes), kept(live, dh)
        g, o = load_some(gates, gate + 2 * gap, lanes), load_some(gates, gate + 3 * gap, lanes)
        squashed = tanh(load_some(floats(s.cells), at, lanes))
        before = load_some(floats(s.cells), at + earlier, lanes) if earlier else splat(0)
        dc = carried + dh * o * (one - squashed * squashed)
        di, df = dc * g * i * (one - i), dc * before * f * (one - f)
        dg, do = dc * i * (one - g * g), dh * squashed * o * (one - o)
        store(carry, 0, dc * f)
        _keep(dgates, gate, lanes, panel, 0, di)
        _keep(dgates, gate + gap, lanes, panel, pitch, df)
        _keep(dgates, gate + 2 * gap, lanes, panel, 2 * pitch, dg)
        _keep(dgates, gate + 3 * gap, lanes, panel, 3 * pitch, do)
    elif s.kind == GRU:
        r, z, n = first, load_some(gates, gate + gap, lanes), load_some(gates, gate + 2 * gap, lanes)
        dh, dhidden = kept(live, dh + carried), floats(s.dhidden)
        dn = dh * (one - z) * (one - n * n)
        dz = dh * (load_some(floats(s.previous), at, lanes) - n) * z * (one - z)
        dr = dn * load_some(floats(s.cells), at, lanes) * r * (one - r)
        store(carry, 0, dh * z)
        store_some(dgates, gate, dr, lanes)
        store_some(dgates, gate + gap, dz, lanes)
        store_some(dgates, gate + 2 * gap, dn, lanes)
        _keep(dhidden, gate, lanes, panel, 0, dr)
        _keep(dhidden, gate + gap, lanes, panel, pitch, dz)
        _keep(dhidden, gate + 2 * gap, lanes, panel, 2 * pitch, dn * r)
    else:
        _keep(dgates, gate, lanes, panel, 0, kept(live, dh) * (one - first * first))


@inline
def _keep(tensor: Any, at: int, lanes: int, panel: Any, offset: int, value: Any) -> None:
    store_some(tensor, at, value, lanes)
    store(panel, offset, value)
