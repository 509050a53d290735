"""What NVIDIA rates each model of GPU at, and how much of that healthy cards are known to reach.

Rates are dense, with float32 sums, which on GeForce cards halves the marketed figure. docs/health.md has the sources.
"""

from typing import NamedTuple

from gpubench.devices.device import DeviceInfo


class Datasheet(NamedTuple):
    multiprocessors: int
    memory_gb_s: float
    power_w: float
    # In TFLOP/s. None where the card lacks the format, or its rate is unconfirmed.
    float32: float
    tf32: float | None
    float16: float
    fp8: float | None
    is_sxm: bool = False  # it sits on NVIDIA's own board, which gives it its whole link

    def gflop_s(self, dtype: str) -> float | None:
        rates = {"float32": self.float32, "tf32": self.tf32, "float16": self.float16, "bfloat16": self.float16}
        rate = self.fp8 if dtype.startswith("float8") else rates.get(dtype)
        return rate and 1e3 * rate


# By the driver's exact name: an L40 has half the rate of an L40S, and an A10G is no A10.
DATASHEETS = {
    "Tesla T4": Datasheet(40, 320, 70, 8.1, None, 65, None),
    "Tesla V100-PCIE-32GB": Datasheet(80, 900, 250, 14.1, None, 112, None),
    "Tesla V100-SXM2-32GB": Datasheet(80, 900, 300, 15.7, None, 125, None, is_sxm=True),
    "NVIDIA A10": Datasheet(72, 600, 150, 31.2, 62.5, 125, None),
    "NVIDIA A30": Datasheet(56, 933, 165, 10.3, None, 165, None),
    "NVIDIA A40": Datasheet(84, 696, 300, 37.4, 74.85, 149.7, None),
    "NVIDIA RTX A6000": Datasheet(84, 768, 300, 38.7, 77.4, 154.8, None),
    "NVIDIA A100-PCIE-40GB": Datasheet(108, 1555, 250, 19.5, 156, 312, None),
    "NVIDIA A100-SXM4-40GB": Datasheet(108, 1555, 400, 19.5, 156, 312, None, is_sxm=True),
    "NVIDIA A100 80GB PCIe": Datasheet(108, 1935, 300, 19.5, 156, 312, None),
    "NVIDIA A100-SXM4-80GB": Datasheet(108, 2039, 400, 19.5, 156, 312, None, is_sxm=True),
    "NVIDIA L4": Datasheet(58, 300, 72, 30.3, 60.5, 121, 242),
    "NVIDIA L40": Datasheet(142, 864, 300, 90.5, 90.5, 181, None),
    "NVIDIA L40S": Datasheet(142, 864, 350, 91.6, 181, 362, 724),
    "NVIDIA RTX 6000 Ada Generation": Datasheet(142, 960, 300, 91.1, None, 364, None),
    "NVIDIA H100 PCIe": Datasheet(114, 2000, 350, 51.2, 378, 756, 1512),
    "NVIDIA H100 80GB HBM3": Datasheet(132, 3352, 700, 66.9, 494.7, 989.4, 1979, is_sxm=True),
    "NVIDIA H100 NVL": Datasheet(132, 3940, 400, 60.3, 417.5, 835, 1670),
    "NVIDIA H200": Datasheet(132, 4800, 700, 66.9, 494.5, 989, 1978, is_sxm=True),
    "NVIDIA B200": Datasheet(148, 7672, 1000, 74.4, 1125, 2250, 4500, is_sxm=True),
    "NVIDIA GeForce RTX 3090": Datasheet(82, 936, 350, 35.6, 35.6, 71.2, None),
    "NVIDIA GeForce RTX 4090": Datasheet(128, 1008, 450, 82.6, 82.6, 165.2, 330.4),
    "NVIDIA GeForce RTX 5090": Datasheet(170, 1792, 575, 104.8, 104.8, 209.5, 419),
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": Datasheet(188, 1792, 600, 126.0, None, 503.8, 1008),
}

# The least and the most of its datasheet that a healthy card reaches. They were published for the SXM cards, whose
# PCIe twins have half to three quarters of the power, and so have no range here.
_A100S = "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB"
HEALTHY_MEMORY = {
    **dict.fromkeys(_A100S, (0.79, 0.86)),
    "NVIDIA H100 80GB HBM3": (0.87, 0.95),
    "NVIDIA H200": (0.83, 0.93),
}
# In 16 bits. An H200 is an H100 with other memory: its multiprocessors, clocks and power limit are the same.
HEALTHY_PRODUCTS = {
    **dict.fromkeys(_A100S, (0.79, 0.95)),
    **dict.fromkeys(("NVIDIA H100 80GB HBM3", "NVIDIA H200"), (0.70, 0.87)),
    "NVIDIA B200": (0.61, 0.78),
    "NVIDIA L40S": (0.49, 0.75),
}
# Clouds and dense servers give these cards 8 of their 16 lanes, and a virtual machine cannot see the slot.
WIRED_WITH_8_LANES = "Tesla T4", "NVIDIA T4G", "NVIDIA A10", "NVIDIA A10G", "NVIDIA L4", "NVIDIA L40S"
LANE_GB_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}  # the most that one carries, by PCIe generation
# GB/s of pinned copies over 16 lanes, by PCIe generation: the least that is accepted, and the usual.
HEALTHY_LINK = {3: (10.5, 13.0), 4: (21.0, 26.0), 5: (48.0, 51.0)}  # the third is half the fourth, as its signal is


def datasheet(device: DeviceInfo) -> Datasheet | None:
    """None for an unknown model, and for a part of a known one. An imported result does not know its size."""
    sheet = DATASHEETS.get(device.name)
    return sheet if sheet and device.units in (1, sheet.multiprocessors) else None
