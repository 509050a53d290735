"""Mixtures of experts."""

from gpubench.ops import Moe, Vector
from tests.examples import sequences

EXAMPLES = {
    "moe-uneven": Moe(input=Vector(features=70), batch=90, experts=7, active=2, units=53, bias=True, skew=2.0),
    "moe-decode": Moe(input=sequences(1, 64), batch=3, experts=9, active=3, units=32, gated=False, function="gelu"),
}


def pytorch(torch, op, t):
    """Every expert on every token."""
    functional = torch.nn.functional
    projected = torch.einsum("...f,epf->...ep", t["x"], t["w_up"]) + t.get("b_up", 0)
    gate, other = projected.chunk(2, -1) if op.gated else (projected, 1)
    name, options = ("gelu", {"approximate": "tanh"}) if op.function == "gelu_tanh" else (op.function, {})
    hidden = getattr(functional, name)(gate, **options) * other
    results = torch.einsum("...eu,efu->...ef", hidden, t["w_down"]) + t.get("b_down", 0)
    return (results.take_along_dim(t["choices"].long()[..., None], -2) * t["shares"][..., None]).sum(-2)
