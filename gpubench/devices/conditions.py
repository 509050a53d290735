"""What else was going on while a case was timed."""

from typing import Protocol

from msgspec import Struct


class Conditions(Struct, frozen=True, kw_only=True, gc=False):
    """Whatever could not be read is None. Clocks are the lowest seen; power and temperature the highest."""

    clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    temperature_c: float | None = None
    throttle_reasons: tuple[str, ...] = ()
    polls: int | None = None  # where there were several, a reason that showed only for a moment is left out
    other_processes: int | None = None
    load_average: float | None = None
    other_cores: float | None = None  # CPU time that other programs took, in cores


class CardState(Struct, frozen=True, kw_only=True):
    """What a GPU's driver says of its hardware. Whatever could not be read is None."""

    link_width: int | None = None  # PCIe lanes. An idle link narrows and slows, so these two are read under load
    link_generation: int | None = None
    max_link_width: int | None = None  # often the card's own, though its slot has fewer
    max_link_generation: int | None = None
    slot_link_width: int | None = None  # a virtual machine does not show it
    corrected_errors: int | None = None  # of ECC, since the driver loaded
    uncorrected_errors: int | None = None
    lifetime_corrected_errors: int | None = None
    lifetime_uncorrected_errors: int | None = None
    retired_pages: int | None = None
    retirement_pending: bool | None = None
    remapped_rows: int | None = None
    remapping_pending: bool | None = None
    remapping_failed: bool | None = None
    repair_pending: bool | None = None  # a memory channel or a pair of multiprocessors waits for its spare
    unrepairable: bool | None = None  # its memory is, or its caches have passed NVIDIA's limit of errors
    default_power_limit_w: float | None = None
    memory_gb_s: float | None = None  # its highest memory clock times its bus
    is_partitioned: bool = False  # MIG


class Monitor(Protocol):
    """Watches a device from its creation on."""

    def poll(self) -> None: ...

    def conditions(self) -> Conditions: ...

    def present(self) -> tuple[float | None, float | None, float | None]:
        """The clock in MHz, the power in watts and the temperature in Celsius."""

    def card_state(self) -> CardState | None: ...

    def energy_j(self) -> float | None:
        """A running count, which the hardware updates only every so often."""
