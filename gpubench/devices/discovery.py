"""Turns --device into a device. A GPU that is present but unusable is an error, never a quiet run on the CPU."""

import os
import re
from importlib import import_module
from types import ModuleType

from gpubench.devices import cpu
from gpubench.devices.device import Device, DeviceInfo
from gpubench.devices.driver import Driver, has_nvidia_card, query_driver
from gpubench.devices.toolchain import conflicts, installed
from gpubench.errors import InputError, MachineError, install_hint, suggest

_OR_CPU = "To measure the CPU instead, pass --device cpu."


def parse_device(text: str) -> tuple[str, int]:
    if match := re.fullmatch(r"(auto|cpu)|cuda(?::([0-9]{1,4}))?", text.strip().lower()):
        return match[1] or "cuda", int(match[2] or 0)
    if text.strip().lower() == "all":
        raise InputError("--device all is for gpubench run; here, name one device")
    raise InputError(f"--device: unknown device '{text}'; {suggest(text, ['auto', 'cpu', 'cuda', 'cuda:N'])}")


def usable_driver() -> Driver:
    """The driver, with no GPUs if the machine has none or they were hidden on purpose."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Driver()
    driver = query_driver()
    if driver.error:
        raise MachineError(
            f"the NVIDIA driver does not start: {driver.error}. Reboot if it was just updated, "
            f"and otherwise reinstall it until nvidia-smi works. {_OR_CPU}"
        )
    if not driver.capabilities and has_nvidia_card():
        cause = "its driver sees no GPU" if driver.installed else "its driver (libcuda) is missing"
        raise MachineError(
            f"this machine has an NVIDIA card, but {cause}. Install driver 525 or later and check nvidia-smi and "
            f"CUDA_VISIBLE_DEVICES; start a container with --gpus all. {_OR_CPU}"
        )
    if driver.capabilities and driver.cuda_major < 12:
        raise MachineError(f"the NVIDIA driver supports only CUDA {driver.cuda_major}; install 525 or later. {_OR_CPU}")
    return driver


def _cuda(driver: Driver) -> ModuleType:
    try:
        return import_module("gpubench.devices.cuda")
    except ImportError as error:
        # CuPy wraps the loader's error in a page of general advice.
        unloadable = f"its libraries do not load ({error.__cause__ or error})"
        cause = f"{error.name} is not installed" if isinstance(error, ModuleNotFoundError) else unloadable
        raise MachineError(
            f"this machine has an NVIDIA GPU, but {cause}: {install_hint(driver.extra)}. {_OR_CPU}"
        ) from None


def open_device(text: str) -> Device:
    kind, index = parse_device(text)
    driver = Driver() if kind == "cpu" else usable_driver()
    count = len(driver.capabilities)
    if kind != "cuda" and not count:
        return cpu.CpuDevice()
    if index >= count:
        seen = f"only cuda:0 to cuda:{count - 1} exist" if count > 1 else "only cuda:0 exists"
        raise MachineError(f"--device {text}: {seen if count else 'no NVIDIA GPU is visible'}. {_OR_CPU}")
    cuda = _cuda(driver)
    try:
        device: Device = cuda.CudaDevice(index)
    except MachineError:
        raise
    except Exception as error:  # CuPy, NVRTC and the driver each have their own types
        fix = " ".join(conflicts(installed(), driver)) or (
            f"this driver and GPU need the {driver.extra} extra and no other: in a fresh environment, "
            f"{install_hint(driver.extra)}."
        )
        raise MachineError(
            f"cuda:{index} cannot compile and launch a kernel ({type(error).__name__}: {error}): {fix} {_OR_CPU}"
        ) from None
    return device


def list_devices(gpus: bool = True) -> list[DeviceInfo]:
    driver = usable_driver() if gpus else Driver()
    return [*(_cuda(driver).describe(index) for index in range(len(driver.capabilities))), cpu.describe()]
