"""A plugin whose matmul misbehaves as FAULTS says, for example "2:crash,3:hang", and that logs each tile it binds."""

import ctypes
import os
import signal
import time

import numpy as np

from gpubench import plugin

FAULTS = dict(pair.split(":") for pair in os.environ.get("FAULTS", "").split(",") if pair)
TILES = [int(value) for value in os.environ.get("TILES", "1,2,3").split(",")]
UNIT_S = float(os.environ.get("UNIT_S", "0.003"))


@plugin.kernel("matmul", backend="cpu", space={"n": TILES})
def faulty(case, tile, buffers):
    fault, launches = FAULTS.get(str(tile["n"])), []
    with open("bound.log", "a") as log:  # noqa: PTH123
        print(os.getpid(), case.op.m, tile["n"], file=log)

    def launch(stream):
        launches.append(None)
        if fault == "crash":
            ctypes.string_at(0)
        elif fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            ctypes.PyDLL(None).sleep(3600)  # holds the GIL, as a numba kernel would
        elif fault == "raise":
            raise RuntimeError("too many resources requested")
        rows = slice(case.op.m // 2 if fault == "half" else None)
        np.matmul(buffers["x"][rows], buffers["w"], out=buffers["y"][rows])
        if fault == "integers" and buffers["x"].flat[0].is_integer():
            buffers["y"][0, 0] += 1
        if fault == "later" and len(launches) > 12:
            buffers["y"][0, 0] += 1
        print("a kernel's chatter must not confuse the supervisor")
        time.sleep(0 if fault else UNIT_S * (1 + tile["n"] % 7))

    return launch
