"""A PyTorch module in the place of a suite."""

from dataclasses import replace
from pathlib import Path

from gpubench.cli.output import say
from gpubench.importers import read_source
from gpubench.importers.saving import as_suite
from gpubench.suite import Suite
from gpubench.units import counted


def suite_of_module(source: str) -> Suite:
    found = read_source(Path(source))
    suite, _ = as_suite(found, Path(source))
    say(f"Read {counted(sum(layer.repeat for layer in suite.layers), 'layer')}, {len(suite.layers)} of them distinct.")
    for note in found.notes:
        say(note)
    if not found.has_values:
        say("The module is on the meta device, so only its layers are timed.")
        return suite
    return replace(suite, module=str(Path(source).absolute()))
