"""Work for the money, and work a joule."""

import math
import re
from collections.abc import Mapping, Sequence

import pandas as pd

from gpubench.devices.datasheets import datasheet
from gpubench.errors import InputError, suggest

WORTH = ["price", "gflop_s_a_price", "gflop_a_joule", "energy_source"]


def with_worth(sides: pd.DataFrame, prices: Mapping[str, float]) -> pd.DataFrame:
    """Adds `WORTH` to each side's median_ms, flops and joules, and as `value` its work for the money over the first's.

    Where energy was not measured, it is the datasheet's power times the time.
    """
    ms, sheets = sides["median_ms"], [datasheet(run.device) for run in sides["header"]]
    rated_j = ms / 1e3 * [sheet.power_w if sheet else math.nan for sheet in sheets]
    joules = sides["joules"].fillna(rated_j)
    price = pd.Series([prices.get(side, math.nan) for side in sides.index], sides.index, float)
    source = pd.Series("", sides.index).mask(rated_j.notna(), "rated").mask(sides["joules"].notna(), "measured")
    cost = price * ms
    return sides.assign(
        price=price,
        gflop_s_a_price=sides["flops"] / ms / 1e6 / price,
        gflop_a_joule=sides["flops"] / 1e9 / joules.where(joules > 0),
        energy_source=source,
        value=next(iter(cost.dropna()), math.nan) / cost,
    )


def amount(text: str) -> float:
    if re.fullmatch(r"\D*[1-9]\d{0,2}\.\d00", text.strip()):
        raise InputError(f"--price: the point in '{text}' may mark thousands; leave it out, or drop the last zero")
    try:
        value = float(text.strip().lstrip("$\u20ac\u00a3"))
    except ValueError:
        value = 0
    if not 0 < value < math.inf:
        raise InputError(f"--price: expected a number over 0, with no thousands separator, got '{text}'")
    return value


def _sides_called(name: str, devices: Mapping[str, str]) -> list[str]:
    """By the closest kind of match that there is, so that L40 is not the L40S. `devices` has each side's."""
    wanted, lowered = name.strip().lower(), {side: device.lower() for side, device in devices.items()}
    sides = (
        [side for side, device in lowered.items() if wanted in (side.lower(), device)]
        or [side for side in lowered if side.lower().endswith(f"({wanted})")]  # its --machine label
        or [side for side, device in lowered.items() if wanted in device.replace("-", " ").split()]
        or [side for side, device in lowered.items() if wanted in device]
    )
    if not sides:
        known = sorted({*devices, *devices.values()})
        raise InputError(f"--price: no device is called '{name}'; {suggest(name, known)}")
    if len(models := sorted({devices[side] for side in sides})) > 1:
        raise InputError(f"--price: '{name}' could be {' or '.join(models)}; give more of the name")
    return sides


def prices_of(given: Sequence[str], table: pd.DataFrame) -> dict[str, float]:
    """Each side's price, from NAME=AMOUNT texts. NAME is a side, its label, or all or part of its device's name."""
    prices, devices = dict[str, float](), dict(zip(table["side"], table["device"], strict=True))
    for text in given:
        name, _, figure = text.rpartition("=")
        if not name.strip():
            raise InputError(f"--price: expected NAME=AMOUNT, as in H100=2.50; got '{text}'")
        sides = _sides_called(name, devices)
        if twice := prices.keys() & {*sides}:
            raise InputError(f"--price: {min(twice)} has two prices")
        prices |= dict.fromkeys(sides, amount(figure))
    return prices
