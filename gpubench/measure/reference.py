"""A case's sets of inputs, and what its op's reference makes of each. Nothing is computed until it is asked for."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path

from gpubench.files import PACKAGE, digest
from gpubench.measure.data import Data, chained_data, data_for, exact_inputs, exact_outputs, real_inputs
from gpubench.measure.ledger import Ledger
from gpubench.measure.shelf import Kept, Shelf
from gpubench.ops import Arrays, Case
from gpubench.sources import source_digest

SEEDED, INTEGER = "seeded", "integer"


class Reference:
    """Shared by every backend that runs the case."""

    def __init__(
        self,
        case: Case,
        true_output: bool = False,
        given: Arrays | None = None,
        shelf: Shelf | None = None,
        ledger: Ledger | None = None,
        at_work: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`given` are inputs in place of the seeded ones. `at_work` surrounds whatever may take long."""
        self.case, self.given, self.ledger = case, given, ledger or Ledger()
        self._true_output, self._shelf, self._at_work = true_output, shelf or Shelf(), at_work
        self._latest: tuple[str, Data] | None = None

    @cached_property
    def page(self) -> str | None:
        """Its name in the ledger on disk. A plugin's reference may depend on anything, so its op has none."""
        if self.given or not Path(inspect.getfile(type(self.case.op))).is_relative_to(PACKAGE):
            return None
        case, sources = self.case, source_digest(PACKAGE / "ops", PACKAGE / "measure", PACKAGE / "devices")
        return digest(case.op.name, case.shape, case.pass_, case.dtype, sources)

    def kept(self, what: Hashable, make: Callable[[], Kept]) -> Kept:
        """From the shelf, if an earlier visit to the case left it there."""
        return make() if self.given else self._shelf.get(self.case, what, make)

    def inputs(self, dataset: str) -> Arrays:
        if self._latest and self._latest[0] == dataset:
            return self._latest[1].inputs
        self._latest = None
        with self._at_work():
            if dataset == INTEGER:
                return exact_inputs(self.case)
            return self.given or self.kept("inputs", lambda: real_inputs(self.case, self._true_output))

    def data(self, dataset: str) -> Data:
        """Only the latest stays in memory, unless the shelf has room."""
        if not self._latest or self._latest[0] != dataset:
            inputs = self.inputs(dataset)
            with self._at_work():
                self._latest = dataset, self._computed(dataset, inputs)
        return self._latest[1]

    @property
    def real(self) -> Data:
        return self.data(SEEDED)

    def _computed(self, dataset: str, inputs: Arrays) -> Data:
        if dataset == INTEGER:
            return Data(inputs, exact_outputs(self.case, inputs), None)
        if self.given:
            return chained_data(self.case, inputs)
        return Data(inputs, *self.kept("outputs", lambda: data_for(self.case, inputs)[1:]))
