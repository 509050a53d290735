"""Plugin kernels in NumPy: faulty ones with ordinary bugs, and right ones that compute in unusual ways."""

from dataclasses import dataclass

import numpy as np

from gpubench.backends import Kernel, Launch
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench, Reference
from gpubench.ops import Case


@dataclass(frozen=True)
class Specimen:
    case: Case
    bind: object  # (op, buffers) -> launch()
    said: str = ""  # what the failure of a faulty one must say

    def checked(self, device, **declared):
        bind = self.bind

        class Mine(Kernel):
            name = "mine"

            def bind(self, tile, buffers):
                launch = bind(self.case.op, buffers)
                return Launch(lambda stream: launch())

        kernel = type("Declared", (Mine,), declared)(self.case, device.info)
        with np.errstate(all="ignore"):
            return verify(Bench(device, kernel, Reference(self.case)), {})


def collector():
    """A dict of specimens, and the decorators that add to it a bind(op, buffers) and a launch(op, buffers)."""
    found = {}

    def binding(case, said=""):
        def add(bind):
            found[bind.__name__] = Specimen(case, bind, said)
            return bind

        return add

    def launching(case, said=""):
        def add(launch):
            found[launch.__name__] = Specimen(case, lambda op, buffers: lambda: launch(op, buffers), said)
            return launch

        return add

    return found, binding, launching
