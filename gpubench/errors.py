"""The errors that reach a user as a message and an exit code rather than a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class GpubenchError(Exception):
    exit_code = 1


class InputError(GpubenchError):
    """A file or an option is wrong."""

    exit_code = 2


class MachineError(GpubenchError):
    """The request is sound, but this machine cannot carry it out."""

    exit_code = 3


class Refusal(ValueError):
    """An error in what is being read that names its cause already, and so is passed on as it is."""


class RunWarning(UserWarning):
    """Raised in the worker for something that the user should hear of, and passed on to them."""


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Whatever is wrong with the input read inside becomes an InputError that names this place first."""
    try:
        yield
    except RecursionError:
        raise InputError(f"{place}: values are nested too deeply") from None
    except OSError as error:
        raise InputError(f"{place}: cannot be read: {error.strerror}") from None
    except (ValueError, InputError) as error:
        raise InputError(f"{place}: {error}") from None


def install_hint(extra: str) -> str:
    """How to install an extra. It names the checkout, since a package of this name on an index is another project."""
    return f"run pip install '.[{extra}]' in the gpubench checkout"


@contextmanager
def missing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turns an ImportError inside into a MachineError that says which extra to install."""
    try:
        yield
    except ImportError as error:
        raise MachineError(f"{purpose} needs the {extra} extra ({error}): {install_hint(extra)}") from None


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about a word that is not among the choices."""
    known = list(choices)
    by_lower_case = {choice.lower(): choice for choice in known}
    if close := get_close_matches(str(word).lower()[:200], by_lower_case, n=1):
        return f"did you mean '{by_lower_case[close[0]]}'?"
    return f"choose from {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}"
