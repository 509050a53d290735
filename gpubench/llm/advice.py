"""What fits in a device's memory, and what to change if nothing does."""

from contextlib import suppress

from gpubench.devices import DeviceInfo
from gpubench.errors import InputError
from gpubench.llm.deployment import Deployment, deploy, gpu_counts
from gpubench.llm.shapes import Shapes
from gpubench.suite.serving import USABLE_MEMORY

_NARROWER = "int8", "int4"  # which every GPU with a Triton kernel can run


def largest_batch(deployment: Deployment, device: DeviceInfo) -> int:
    room = int(USABLE_MEMORY * device.memory_bytes) - deployment.rank_weight_bytes
    return max(room // max(deployment.rank_cache_bytes, 1), 0)


def what_would_fit(shapes: Shapes, dtype: str, weights: str | None, gpus: int, batch: int, device: DeviceInfo) -> str:
    """The least change of each option that would make room for a batch, or failing that of two together."""

    def fewest_gpus(format_: str | None) -> int | None:
        with suppress(InputError):  # the model cannot be stored in that format
            counts = (count for count in gpu_counts(shapes, format_) if count >= gpus)
            return next((n for n in counts if largest_batch(deploy(shapes, dtype, format_, n), device) >= batch), None)
        return None

    needed = {format_: fewest_gpus(format_) for format_ in (weights, *_NARROWER)}
    smaller = largest_batch(deploy(shapes, dtype, weights, gpus), device)
    ways = [f"{option} {value}" for option, value in (("--batch", smaller), ("--gpus", needed[weights])) if value]
    ways += [f"--weights {format_}" for format_ in _NARROWER if needed[format_] == gpus][:1]
    if (narrowest := needed[_NARROWER[-1]]) and gpus < narrowest != needed[weights]:
        ways.append(f"--gpus {narrowest} --weights {_NARROWER[-1]}")
    if not ways:
        return "It would not fit on any number of these that divides it, even with 4-bit weights."
    return f"It would fit with {', or with '.join(ways)}."
