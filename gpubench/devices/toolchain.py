"""The packages that compile and launch GPU code, and the ways in which installing PyTorch can break them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions

from gpubench.devices.driver import Driver

_WANTED = re.compile(r"cupy.*|numba-cuda|cuda-core|nvidia-(cuda-nvrtc|cuda-nvcc|nvvm|nvjitlink|cudnn|cublas)(-cu\d+)?")
_AFRESH = "In a fresh environment, install PyTorch first and then the extra"


@cache
def installed() -> dict[str, str]:
    """Every package's version, by its normalised name."""
    return {(package.name or "").replace("_", "-").lower(): package.version for package in distributions()}


@cache
def toolchain() -> dict[str, str]:
    """The versions of the installed packages that compile or launch GPU code."""
    return {name: version for name, version in sorted(installed().items()) if _WANTED.fullmatch(name)}


def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def load_compilers() -> None:
    """Must come before PyTorch is imported, or cuda.pathfinder takes PyTorch's nvJitLink, of whichever version."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    for name in ("nvJitLink", "nvrtc"):
        with suppress(DynamicLibNotFoundError):  # whatever needs it says so
            load_nvidia_dynamic_lib(name)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def conflicts(packages: Mapping[str, str], driver: Driver) -> list[str]:
    """What is wrong with this set of packages on this driver, each with its fix."""
    extras = [major for major in (12, 13) if f"cupy-cuda{major}x" in packages]
    if len(extras) != 1:
        return ["both CUDA extras are installed. Install only one, in a fresh environment."] if extras else []
    major, problems = extras[0], []
    suffix = "-cu12" if major == 12 else ""
    bindings = packages.get("cuda-bindings")
    if major > driver.cuda_major:
        problems.append(f"the cuda13 extra needs driver 580 or later. In a fresh environment, install {driver.extra}.")
    elif bindings and _release(bindings)[0] != major:
        fix = "torch<2.11" if major == 12 else "torch>=2.11"
        problems.append(
            f"cuda-bindings is {bindings}, but the cuda{major} extra needs {major}.x: a PyTorch for another CUDA "
            f"replaces it. {_AFRESH}: pip install '{fix}' && pip install '.[cuda{major}]'"
        )
    elif "torch" in packages and "nvidia-cudnn-cu13" in packages and driver.cuda_major < 13:
        problems.append(
            f"PyTorch {packages['torch']} is built for CUDA 13, which needs driver 580 or later. {_AFRESH}: "
            "pip install 'torch<2.11' && pip install '.[cuda12]'"
        )
    linker = packages.get(f"nvidia-nvjitlink{suffix}")
    nvvm_name = "nvidia-cuda-nvcc-cu12" if major == 12 else "nvidia-nvvm"
    if linker and (nvvm := packages.get(nvvm_name)) and _release(linker) < _release(nvvm):
        wanted = ".".join(map(str, _release(linker)))
        problems.append(
            f"nvJitLink {linker} cannot link what NVVM {nvvm} compiles, so numba's kernels fail. PyTorch holds "
            f"nvJitLink back, so match it: pip install '{nvvm_name}=={wanted}.*'"
        )
    return problems
