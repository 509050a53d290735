"""Which software a backend's times depend on."""

import platform
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from gpubench.backends.registry import backends
from gpubench.devices import DeviceInfo
from gpubench.devices.toolchain import toolchain
from gpubench.version import __version__


def library_versions(device: DeviceInfo, backend: str) -> dict[str, Any]:
    packages = ["numpy", "numba", "llvmlite", *filter(find_spec, backends()[backend].packages)]
    versions = {"gpubench": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in packages}
    return versions | {"driver": device.driver} | (toolchain() if device.kind == "cuda" else {})
