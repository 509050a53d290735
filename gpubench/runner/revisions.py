"""A plugin as it was at a commit, without touching the working tree."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpubench.errors import InputError
from gpubench.plugin.loading import Version


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    environment = os.environ | ({"GIT_INDEX_FILE": str(index)} if index else {})
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=False
        )
    except OSError as error:
        raise InputError(f"--base: git cannot be run: {error.strerror}") from None
    if done.returncode:
        raise InputError(f"--base: {done.stderr.strip().removeprefix('fatal: ') or 'git failed'}")
    return done.stdout.strip()


@contextmanager
def base_version(plugins: Sequence[Path], base: str) -> Iterator[Version]:
    """`base` is a file that stands for the one plugin, or a commit, whose tree is copied to a temporary folder."""
    if Path(base).is_file():
        if len(plugins) != 1:
            raise InputError("--base: a file stands for one --plugin; for several, name a commit")
        yield Version((Path(base).resolve(),))
        return
    home = plugins[0].resolve().parent
    try:
        root = Path(_git(home, "rev-parse", "--show-toplevel"))
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}")
    except InputError as error:
        hint = "A shallow clone may lack it: fetch it first"
        raise InputError(
            f"--base: '{base}' is neither a file nor a commit of {home} ({str(error)[8:]}). {hint}"
        ) from None
    with tempfile.TemporaryDirectory() as folder:
        tree, index = Path(folder, "tree"), Path(folder, "index")
        _git(root, "read-tree", commit, index=index)
        _git(root, "checkout-index", "--all", f"--prefix={tree}/", index=index)
        copies = []
        for plugin in (path.resolve() for path in plugins):
            if not plugin.is_relative_to(root) or not (tree / plugin.relative_to(root)).is_file():
                raise InputError(f"--base: {base} has no file {os.path.relpath(plugin, root)}")
            copies.append(tree / plugin.relative_to(root))
        yield Version(tuple(copies), root.resolve(), tree)
