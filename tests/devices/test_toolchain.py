import pytest

from gpubench.devices.driver import Driver
from gpubench.devices.toolchain import conflicts

CUDA12 = {"cupy-cuda12x": "14.2", "cuda-bindings": "12.9.4", "nvidia-cuda-nvcc-cu12": "12.9.86"}
CUDA13 = {"cupy-cuda13x": "14.2", "cuda-bindings": "13.0.3", "nvidia-nvvm": "13.5.79", "nvidia-nvjitlink": "13.5.79"}
TORCH12 = {"torch": "2.9.1", "nvidia-cudnn-cu12": "9.10", "nvidia-nvjitlink-cu12": "12.8.93"}
TORCH13 = {"torch": "2.14.1", "nvidia-cudnn-cu13": "9.20", "nvidia-nvjitlink": "13.0.88"}


@pytest.mark.parametrize(
    ("packages", "cuda_major", "fix"),
    [
        (CUDA12, 12, None),
        (CUDA13, 13, None),
        (CUDA13 | TORCH12, 13, None),
        (CUDA13, 12, "install cuda12"),
        (CUDA12 | CUDA13, 13, "only one"),
        (CUDA12 | TORCH13, 12, "torch<2.11"),
        (CUDA12 | TORCH13 | {"cuda-bindings": "13.0.3"}, 13, "torch<2.11"),
        (CUDA13 | TORCH13, 13, "nvidia-nvvm==13.0.*"),
        (CUDA12 | TORCH12, 12, "nvidia-cuda-nvcc-cu12==12.8.*"),
    ],
)
def test_a_broken_set_of_packages_is_named_with_its_fix(packages, cuda_major, fix):
    problems = conflicts(packages, Driver(True, cuda_major, (90,)))
    assert [fix in problem for problem in problems] == ([True] if fix else [])
