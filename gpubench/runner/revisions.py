"""The two versions that `ab` compares. The base is copied out of git without touching the working tree."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpubench.errors import InputError, blaming
from gpubench.plugin.version import Version


@dataclass(frozen=True)
class Versions:
    base: Version
    new: Version
    lacks: list[str] = field(default_factory=list)  # what should be in the base's copy and is not, in sentences
    is_unbuilt: bool = False  # the copy has only what git tracks


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=os.environ | variables, capture_output=True, check=False
        )
    except OSError as error:
        raise InputError(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        raise InputError(done.stderr.decode(errors="replace").strip().removeprefix("fatal: ") or "git failed")
    return os.fsdecode(done.stdout).strip()


def is_ignored(file: Path) -> bool:
    with suppress(InputError):
        return bool(_git(file.parent, "check-ignore", "--", str(file)))
    return False


def _root_of(folder: Path) -> Path:
    """A plugin in a submodule goes by the commits of the repository in which the command runs."""
    root, here = Path(_git(folder, "rev-parse", "--show-toplevel")).resolve(), Path.cwd()
    above = _git(root, "rev-parse", "--show-superproject-working-tree")
    outer = _root_of(Path(above)) if above and not here.is_relative_to(root) else root
    return outer if here.is_relative_to(outer) else root


def _check_out(store: Path, commit: str, copy: Path, tree: Path) -> Iterator[Path]:
    """Writes a commit and its submodules, from the git folder `store`. Yields each submodule that is not to be had."""
    copy.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        place = {"GIT_DIR": str(store), "GIT_WORK_TREE": str(copy), "GIT_INDEX_FILE": f"{folder}/index"}
        _git(copy, "read-tree", commit, **place)
        _git(copy, "checkout-index", "--all", **place)
    entries = (line.split("\t", 1) for line in _git(copy, "ls-tree", "-rz", commit, **place).split("\0") if line)
    submodules = {path: facts.split()[2] for facts, path in entries if facts.startswith("160000")}
    names = {}
    with suppress(InputError):
        listed = _git(copy, "config", "-z", "--file", ".gitmodules", "--get-regexp", r"\.path$", **place)
        pairs = (line.split("\n", 1) for line in listed.split("\0") if line)
        names = {path: key.removeprefix("submodule.").removesuffix(".path") for key, path in pairs}
    for path, wanted in submodules.items():
        # One that has since been moved or removed is still in the store, under its name.
        for own in (tree / path / ".git", store / "modules" / names.get(path, path)):
            with suppress(InputError):
                yield from _check_out(own, wanted, copy / path, tree / path)
                break
        else:
            yield tree / path


def _at_commit(plugins: Sequence[Path], root: Path, commit: str, copy: Path, sides: Versions) -> Versions:
    missing = _check_out(Path(_git(root, "rev-parse", "--absolute-git-dir")), commit, copy, root)
    # One that the working tree has not checked out either plays no part.
    lacks = [
        f"the base's commit of the submodule {path.relative_to(root)} is not in this clone; fetch it there"
        for path in missing
        if (path / ".git").exists()
    ]
    _git(copy, "init", "--quiet", GIT_DIR=str(copy / ".git"))  # for a plugin that asks git where its root is
    files = []
    for plugin in plugins:
        # A link may have led elsewhere in the base.
        inside = [
            path for path in (plugin.parent.resolve() / plugin.name, plugin.resolve()) if path.is_relative_to(root)
        ]
        if not inside:
            raise InputError(f"{plugin} is outside the repository in {root}")
        file = copy / inside[0].relative_to(root)
        files.append(file if file.is_file() else None)
    return Versions(replace(sides.base, files=tuple(files), tree=root, copy=copy), sides.new, lacks, is_unbuilt=True)


def _of_file(plugin: Path, file: Path, sides: Versions) -> Versions:
    """A file at the plugin's own place in another checkout brings that checkout with it."""
    tree, copy = plugin.parent, file.parent
    while tree.name == copy.name and Path.cwd() in tree.parents and not (tree / ".git").exists():
        tree, copy = tree.parent, copy.parent
    if tree == copy:
        return replace(sides, base=replace(sides.base, files=(file,)))
    is_whole = copy != file.parent or (copy / ".git").exists()
    return replace(sides, base=replace(sides.base, files=(file,), tree=tree, copy=copy, is_whole=is_whole))


def _built(sides: Versions, command: str) -> Versions:
    """The command's output goes to stderr, since stdout is the report's."""
    environment = sides.base.environment(os.environ)
    environment["PYTHONPATH"] = sides.base.moved_list(environment["PYTHONPATH"])
    done = subprocess.run(command, shell=True, cwd=sides.base.folder(), env=environment, stdout=2, check=False)
    if done.returncode:
        raise InputError(f"--build: the command exited with code {done.returncode} in the base's copy")
    return replace(sides, is_unbuilt=False)


def _found(plugins: Sequence[Path], base: str, copy: Path, sides: Versions) -> Versions:
    home = plugins[0].resolve().parent
    try:
        root = _root_of(home)
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}")
    except InputError as error:
        if not (base.endswith(".py") and Path(base).is_file()):
            hint = "A shallow clone may lack it: fetch it first"
            raise InputError(f"'{base}' is neither a Python file nor a commit of {home} ({error}). {hint}") from None
        if len(plugins) != 1:
            raise InputError("a file stands for one --plugin; for several, name a commit") from None
        return _of_file(plugins[0].resolve(), Path(base).resolve(), sides)
    return _at_commit(plugins, root, commit, copy, sides)


@contextmanager
def versions(plugins: Sequence[Path], base: str, build: str | None = None) -> Iterator[Versions]:
    """`base` is a commit or, failing that, a file that stands for the one plugin. `build` runs in a commit's copy."""
    with tempfile.TemporaryDirectory(prefix="gpubench-", ignore_cleanup_errors=True) as temporary:
        folder, files = Path(temporary).resolve(), tuple(path.resolve() for path in plugins)
        both = [Version(files, folder / name, log=folder / f"{name}.log") for name in ("base", "new")]
        for version in both:
            version.scratch.mkdir()
        with blaming("--base"):
            sides = _found(plugins, base, folder / "copy", Versions(both[0], both[1]))
        if build and not sides.is_unbuilt:
            raise InputError("--build is for a --base that is a commit")
        yield _built(sides, build) if build else sides
