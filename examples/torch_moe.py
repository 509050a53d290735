"""Your own mixture of experts as a PyTorch function. This one pads every expert to the busiest's tokens.

gpubench run "moe batch=64 features=256 experts=8 active=2 units=128" --plugin examples/torch_moe.py
"""

import torch
import torch.nn.functional as functional

from gpubench import plugin


def only_the_usual(case: plugin.Case) -> str | None:
    is_usual = (case.shape["function"], case.shape["gated"], case.shape["bias"]) == ("silu", True, False)
    return None if is_usual else "it has only gated SiLU, without biases"


@plugin.torch_kernel("moe", unsupported=only_the_usual)
def padded(
    x: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor
) -> torch.Tensor:
    tokens, experts = x.flatten(0, -2), choices.flatten().long()
    seats = functional.one_hot(experts, len(w_up)).cumsum(0).gather(1, experts[:, None])[:, 0] - 1
    seated = tokens.new_zeros(len(w_up), int(seats.max()) + 1, tokens.shape[1])
    seated[experts, seats] = tokens.repeat_interleave(choices.shape[-1], 0)
    gate, other = (seated @ w_up.mT).chunk(2, -1)
    results = ((functional.silu(gate) * other) @ w_down.mT)[experts, seats]
    return (results.view(*choices.shape, -1) * shares[..., None]).sum(-2).to(x.dtype)
