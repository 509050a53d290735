"""Gates real reruns of an unchanged suite, and then a plugin's kernel that was made 30% slower."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from gpubench.report.ruling import FAILING

PLUGIN = """
import numpy as np
from gpubench import plugin

@plugin.kernel("matmul", backend="cpu")
def repeated(case, tile, buffers):
    b = buffers["w"].mT if case.op.transpose_b else buffers["w"]
    return lambda stream: [np.matmul(buffers["x"], b, out=buffers["y"]) for _ in range({})]
"""
COMMAND = [sys.executable, "-m", "gpubench"]


def night(folder: Path, suite: str, name: str, repeats: int) -> Path:
    (folder / "mine.py").write_text(PLUGIN.format(repeats))
    result = folder / f"{name}.json"
    options = ["--device", "cpu", "--out", str(result), "--plugin", str(folder / "mine.py")]
    subprocess.run([*COMMAND, "run", suite, *options], capture_output=True, check=True)
    return result


def failing(result: Path, confirm: bool) -> list[dict[str, str]]:
    """The cases that fail the gate."""
    options = ["--confirm", "--plugin", str(result.parent / "mine.py")] if confirm else []
    command = [*COMMAND, "gate", str(result), "--history", str(result.parent), "--format", "json", *options]
    rows = json.loads(subprocess.run(command, capture_output=True, text=True, check=False).stdout)
    print(result.stem, *options[:1], dict(Counter(row["verdict"] for row in rows)), flush=True)
    return [row for row in rows if row["verdict"] in FAILING]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="smoke")
    parser.add_argument("--keep", type=Path, help="a folder to leave the results in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        confirmed = unconfirmed = 0
        for index in range(5):
            night(folder, arguments.suite, f"history-{index}", 1000)
        for index in range(20):
            result = night(folder, arguments.suite, f"rerun-{index}", 1000)
            unconfirmed += bool(failing(result, confirm=False))
            confirmed += bool(failing(result, confirm=True))
        slower = failing(night(folder, arguments.suite, "slower", 1300), confirm=True)
    caught = [row["kernel"] for row in slower] == ["repeated"]
    print(f"of 20 unchanged reruns, {confirmed} failed with --confirm and {unconfirmed} without (target at most 1)")
    print(f"the slower kernel alone was {'caught' if caught else 'NOT caught'}")
    return int(max(confirmed, unconfirmed) > 1 or not caught)


if __name__ == "__main__":
    raise SystemExit(main())
