"""What a language model's steps mean for its users: how long they wait, and what a token costs."""

import math
from collections.abc import Sequence

import pandas as pd

from gpubench.results.roofline import VENDOR
from gpubench.results.steps import Total, leading
from gpubench.results.table import Row
from gpubench.suite.serving import PREFILL, Serving, decoding

INCLUDED, LEFT_OUT = "included", "left out"  # of the communication between several GPUs


def _ms(total: Total | None) -> float:
    """A step that lacks a case, or has failed, has no time."""
    if total is None or not (total.is_whole or total.lacks_only_collectives) or total.has_failed:
        return math.nan
    return total.ms


def answers(serving: Serving, steps: Sequence[Total], price: float | None = None) -> pd.DataFrame:
    """A row a batch. `price` takes the place of the run's own."""
    fastest, vendors = (
        {one.step: one for one in some} for some in (leading(steps), (t for t in steps if t.backend == VENDOR))
    )
    left_out = steps[0].run.suite.left_out if steps else None
    price = price or serving.price or math.nan

    def answer(batch: int) -> Row:
        fits, names = batch <= serving.largest_batch, (PREFILL, decoding(batch))
        first_ms, token_ms, *vendor_ms = (
            _ms(some.get(name) if fits else None) for some in (fastest, vendors) for name in names
        )
        both = [fastest[name] for name in names] if first_ms > 0 and token_ms > 0 else []
        # Reading a prompt gives its first token. Without some of its products, a rate would look better than it is.
        seconds = (batch * first_ms + (serving.generate - 1) * token_ms) / 1e3
        rate = math.nan if left_out and left_out.products else batch * serving.generate / seconds
        is_silent = any(total.collectives_ms is None for total in both)
        return {
            "batch": batch,
            "prompt": serving.prompt,
            "generate": serving.generate,
            "first_token_ms": first_ms,
            "token_ms": token_ms,
            "tokens_per_s": rate,
            "weight_bytes": serving.weight_bytes,
            "cache_bytes": batch * serving.cache_bytes,
            "fits": fits,
            "largest_batch": serving.largest_batch,
            "cost_per_million": 1e6 * price * serving.gpus / 3600 / rate,
            "model": serving.model,
            "dtype": serving.dtype,
            "weights": serving.weights,
            "gpus": serving.gpus,
            "communication": (LEFT_OUT if is_silent else INCLUDED) if both and serving.gpus > 1 else None,
            "measured": all(total.measured_ms for total in both) if both else None,
            "usable": not any(total.is_disturbed for total in both) if both else None,
            "vendor_first_token_ms": vendor_ms[0],
            "vendor_token_ms": vendor_ms[1],
            "left_out": str(left_out or ""),
        }

    return pd.DataFrame(map(answer, serving.batches))


def shares_of_time(steps: Sequence[Total]) -> pd.DataFrame:
    """A row a kind of layer and a column a step: the layer's share of the sum of the step's cases."""
    shares = {
        total.step: total.timed.groupby(total.timed["layer"].str.partition(".")[2], sort=False)["step_ms"].sum()
        / total.sum_ms
        for total in leading(steps)
        if _ms(total) > 0
    }
    frame = pd.DataFrame(shares)
    return frame.loc[frame.sum(axis=1).sort_values(ascending=False).index]
