"""Work for the money, and work a joule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpubench.devices import DeviceInfo
from gpubench.devices.datasheets import datasheet
from gpubench.errors import InputError, suggest


@dataclass(frozen=True)
class Worth:
    """What one device makes of a set of cases. Whatever is unknown is NaN."""

    ms: float
    flops: float
    price: float
    joules: float
    energy_source: str  # measured, rated, or nothing

    @classmethod
    def of(cls, device: DeviceInfo, ms: float, flops: float, measured_j: float, price: float | None) -> "Worth":
        """Uses the measured energy, or the datasheet's power times the time if `measured_j` is NaN."""
        if not math.isnan(measured_j):
            return cls(ms, flops, price or math.nan, measured_j, "measured")
        sheet = datasheet(device)
        return cls(
            ms, flops, price or math.nan, sheet.power_w * ms / 1e3 if sheet else math.nan, "rated" if sheet else ""
        )

    @property
    def gflop_s_a_price(self) -> float:
        return self.flops / self.ms / 1e6 / self.price

    @property
    def gflop_a_joule(self) -> float:
        return self.flops / 1e9 / self.joules if self.joules else math.nan

    @property
    def cost(self) -> float:
        """Price times time: the less, the more work for the money."""
        return self.price * self.ms

    def columns(self, prefix: str = "") -> dict[str, object]:
        names = "price", "gflop_s_a_price", "gflop_a_joule", "energy_source"
        return {f"{prefix}{name}": getattr(self, name) for name in names}


def _amount(text: str) -> float:
    try:
        amount = float(text.strip().lstrip("$\u20ac\u00a3"))
    except ValueError:
        amount = 0
    if not 0 < amount < math.inf:
        raise InputError(f"--price: expected a number over 0, with no thousands separator, got '{text}'")
    return amount


def prices_of(given: Sequence[str], devices: Mapping[str, str]) -> dict[str, float]:
    """Each side's price, from NAME=AMOUNT texts. NAME is a side, its label, or all or part of its device's name."""
    prices: dict[str, float] = {}
    for text in given:
        name, separator, amount = text.rpartition("=")
        if not (separator and (wanted := name.strip().lower())):
            raise InputError(f"--price: expected NAME=AMOUNT, as in H100=2.50; got '{text}'")
        sides = [side for side, device in devices.items() if wanted in (side.lower(), device.lower())]
        sides = sides or [side for side in devices if side.lower().endswith(f"({wanted})")]  # its --machine label
        # Whole words come first, so that L40 is not the L40S.
        for words in (lambda device: device.replace("-", " ").split(), lambda device: device):
            sides = sides or [side for side, device in devices.items() if wanted in words(device.lower())]
        models = sorted({devices[side] for side in sides})
        if not models:
            raise InputError(
                f"--price: no device is called '{name}'; {suggest(name, sorted({*devices, *devices.values()}))}"
            )
        if len(models) > 1:
            raise InputError(f"--price: '{name}' could be {' or '.join(models)}; give more of the name")
        if twice := prices.keys() & {*sides}:
            raise InputError(f"--price: {min(twice)} has two prices")
        prices |= dict.fromkeys(sides, _amount(amount))
    return prices
