"""The lists of oneDNN's benchdnn: options, and the problems that follow them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from gpubench.errors import blaming
from gpubench.importers.descriptors import READERS, Problem, driver_of
from gpubench.importers.found import Found
from gpubench.suite import limits
from gpubench.suite.names import choose
from gpubench.text import read_text

_OTHER_DRIVERS = (
    "binary bnorm brgemm concat deconv eltwise gnorm graph lnorm lrn pool prelu reduction reorder resampling rnn "
    "shuffle softmax sum zeropad"
)
_DRIVERS = (*READERS, *_OTHER_DRIVERS.split())
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_PASSES = {
    **dict.fromkeys(("fwd_b", "fwd_d", "fwd_i"), "forward"),
    "bwd_d": "gradient",
    **dict.fromkeys(("bwd_w", "bwd_wb"), "coefficient"),
}
_BY_ROWS = ("ab", "abc", "abcd", "abx", "any")  # the tags of a matrix that is not transposed
_MOST_INCLUDED = 1000  # files


@dataclass(frozen=True)
class _Options:
    """Those that change the work. Each holds until it is given again, or until --reset."""

    driver: str | None = None
    batches: tuple[int, ...] = (0,)  # 0 keeps a problem's own
    directions: tuple[str, ...] = ()
    types: tuple[str, ...] = ("f32",)
    is_tf32: bool = False
    relu: bool = False
    stag: tuple[str, ...] = ()  # the layouts of the input
    wtag: tuple[str, ...] = ()  # and of the weights
    match: str = ""


def _words(text: str) -> list[tuple[int, str]]:
    """Each with its line. A backslash at a line's end joins the next line's first word to its last."""
    words: list[tuple[int, str]] = []
    continues = False
    for number, line in enumerate(text.split("\n"), 1):
        found = [word for word in re.findall(r'(?:"[^"]*"|[^\s#])+|#.*', line) if not word.startswith("#")]
        joins, continues = continues, bool(found) and found[-1].endswith("\\")
        found = [word for word in (word.removesuffix("\\") for word in found) if word]
        if joins and found and words and words[-1][1].endswith((",", "+", ":", "=")):
            words[-1] = words[-1][0], words[-1][1] + found.pop(0)
        words += [(number, word) for word in found]
    return words


def is_list(text: str) -> bool:
    """Whether its first word is an option or a problem."""
    first = [word for _, word in _words(text[:100_000])[:1]]
    return any(re.match(r"--[a-z]", word) or driver_of(word) for word in first)


def read_descriptors(text: str, path: Path) -> Found:
    """Reads a benchdnn list. Included files are found from `path`, whose folder or name may give the driver."""
    names = [path.absolute().parent.name, *path.name.split("_")[1:2]]  # as in conv/ and test_conv_all
    reader = _Reader(_Options(next((name for name in names if name in _DRIVERS), None)))
    reader.read(text, (path,))
    return reader.found


class _Reader:
    def __init__(self, options: _Options) -> None:
        self.found, self._options, self._included = Found(), options, 0

    def read(self, text: str, paths: tuple[Path, ...]) -> None:
        """`paths` are this file's and those that include it."""
        for line, word in _words(text):
            with blaming(f"line {line}"):
                if word.startswith("--batch="):
                    self._include(word.partition("=")[2], paths)
                elif word.startswith("-"):
                    self._options = self._with_option(word)
                else:
                    self._add(word)

    def _include(self, name: str, paths: tuple[Path, ...]) -> None:
        # oneDNN's lists name files that are beside an including one, or up to two folders above it.
        places = [folder / name for path in paths for folder in (path.parent, *path.absolute().parents[1:3])]
        if (path := next(filter(Path.is_file, places), None)) is None:
            raise ValueError(f"--batch={name}: there is no such file beside this one")
        if any(path.resolve() == other.resolve() for other in paths):
            raise ValueError(f"--batch={name}: the file includes itself")
        self._included += 1
        limits.require_within(self._included, _MOST_INCLUDED, "or more included files")
        with blaming(name):
            self.read(read_text(path, limits.FILE_BYTES), (path, *paths))

    def _with_option(self, word: str) -> _Options:
        (name, _, given), options = word.removeprefix("--").partition("="), self._options
        values = tuple(filter(None, given.lower().split(",")))
        if name in _DRIVERS:
            return _Options(name)
        if name == "reset":
            return _Options(options.driver)
        if name == "mb":
            if not all(re.fullmatch("[0-9]{1,9}", value) for value in values):
                raise ValueError(f"--mb: expected whole numbers, got {given!r:.40}")
            return replace(options, batches=tuple(map(int, values)) or (0,))
        if name == "dir":
            return replace(options, directions=tuple(choose("direction", value, _PASSES) for value in values))
        if name in ("dt", "cfg"):
            return replace(options, types=values or ("f32",))
        if name == "match":
            return replace(options, match=given)
        if name == "attr-fpmath" and values in ((), ("strict",), ("tf32",)):
            return replace(options, is_tf32=values == ("tf32",))
        if name == "attr-post-ops":
            options = replace(options, relu=values == ("relu",))
            if values not in ((), ("relu",)):
                self.found.left_out[f"the fused post-op {given}"] += 1
            return options
        self.found.left_out[f"the option {word}"] += 1
        if name == "stag":
            return replace(options, stag=values)
        return replace(options, wtag=values) if name == "wtag" else options

    def _add(self, descriptor: str) -> None:
        options, found = self._options, self.found
        driver = options.driver or driver_of(descriptor) or "conv"
        if driver not in READERS:
            raise ValueError(f"this is a list for benchdnn's {driver} driver; only {', '.join(READERS)} are read")
        try:
            is_chosen = re.search(options.match, descriptor)
        except re.error as error:
            raise ValueError(f"--match: {error}") from None
        if not is_chosen:
            return
        if (problem := READERS[driver](descriptor)) is None:
            found.leave("3D convolution", is_product=True)
        elif problem.op.stands_alone:
            self._add_product(problem)
        else:
            self._add_layer(problem)
        limits.require_within(len(found.layers), limits.TABLE_ROWS, "or more problems")

    def _add_product(self, problem: Problem) -> None:
        options = self._options
        if tags := [tag for tag in (*options.stag, *options.wtag) if tag not in _BY_ROWS]:
            raise ValueError(f"the layout {tags[0]:.40} is not read from this list; use a table with a_t and b_t")
        if options.relu:
            self.found.left_out["the fused post-op relu"] += 1
        for dtype in self._dtypes():
            self.found.add(problem.name, problem.op, problem.repeat, None, dtype)

    def _add_layer(self, problem: Problem) -> None:
        options = self._options
        passes = tuple(dict.fromkeys(_PASSES[direction] for direction in options.directions))
        bias = any(direction in ("fwd_b", "bwd_wb") for direction in options.directions)
        op = problem.op.model_copy(update={"bias": bias, "relu": options.relu})
        for dtype in self._dtypes():
            for batch in options.batches:
                self.found.add(problem.name, op.with_batch(batch or op.batch), problem.repeat, passes or None, dtype)

    def _dtypes(self) -> list[str]:
        """A type is one name, or one for each tensor, of which the first two are the operands'."""
        dtypes = []
        for types in self._options.types:
            operands = set(re.findall(r"bf16|[a-z]+[0-9]+(?:_e[0-9]m[0-9])?", types)[:2])
            if len(operands) == 1 and (dtype := _DTYPES.get(operands.pop())):
                dtypes.append("tf32" if dtype == "float32" and self._options.is_tf32 else dtype)
            else:
                self.found.leave(f"a problem in {types}", is_product=True)
        return list(dict.fromkeys(dtypes))
