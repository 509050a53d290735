"""A case's sets of inputs, and what its op's reference makes of each. Nothing is computed until it is asked for."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from gpubench.files import PACKAGE, digest
from gpubench.measure.data import Data, chained_data, data_for, earlier_passes, exact_inputs, exact_outputs, real_inputs
from gpubench.measure.ledger import Ledger
from gpubench.measure.repeats import periods, repeated
from gpubench.measure.shelf import Kept, Shelf
from gpubench.measure.thinning import is_small_enough
from gpubench.ops import Arrays, Case, Op
from gpubench.ops.hard import HardData
from gpubench.sources import source_digest


@dataclass(frozen=True)
class Dataset:
    name: str  # completes "on ..." in a failure
    is_exact: bool = False
    hard: HardData | None = field(default=None, compare=False)
    is_thinned: bool = False

    @classmethod
    def of(cls, hard: HardData, is_thinned: bool = False) -> "Dataset":
        return cls(f"{hard.name} (set {hard.turn + 1})" if hard.turn else hard.name, hard.is_exact, hard, is_thinned)

    @property
    def turn(self) -> int:
        return self.hard.turn if self.hard else 0


SEEDED, INTEGER = Dataset("seeded data"), Dataset("integer data", is_exact=True)
# The first has the period of the hard data, and the second that of the integers.
REPEATING, REPEATING_SOONER = Dataset("seeded data whose rows repeat"), Dataset("seeded data whose rows repeat sooner")
_WORTH_KEEPING = 1 << 24  # elements of inputs that are only drawn. More would crowd out references, which are dearer


class Reference:
    """Shared by every backend that runs the case."""

    def __init__(
        self,
        case: Case,
        whole_layer: bool = False,
        given: Arrays | None = None,
        shelf: Shelf | None = None,
        ledger: Ledger | None = None,
        at_work: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`given` are inputs in place of the seeded ones. `at_work` surrounds whatever may take long."""
        self.case, self.whole_layer, self.given, self.ledger = case, whole_layer, given, ledger or Ledger()
        self._shelf, self._at_work = shelf or Shelf(), at_work
        self._latest: tuple[Dataset, Data] | None = None

    def for_case(self, other: Case) -> "Reference":
        return Reference(other, self.whole_layer, None, None, self.ledger, self._at_work)

    @cached_property
    def page(self) -> str | None:
        """Its name in the ledger on disk. A plugin's reference may depend on anything, so its op has none."""
        if self.given or not Path(inspect.getfile(type(self.case.op))).is_relative_to(PACKAGE):
            return None
        case, sources = self.case, source_digest(PACKAGE / "ops", PACKAGE / "measure", PACKAGE / "devices")
        return digest(case.op.name, case.shape, case.pass_, case.dtype, sources)

    @cached_property
    def hard_sets(self) -> list[Dataset]:
        part = self.part(REPEATING)
        sets = map(Dataset.of, part.op.hard_data(part.pass_, part.precision))
        return [one for one in sets if not (one.hard and one.hard.may_overflow) or self._is_in_range(one)]

    def _is_in_range(self, dataset: Dataset) -> bool:
        most = 2.0 ** (self.case.precision.largest_exponent - 1)
        return all(bool((np.abs(values) < most).all()) for values in self.data(dataset).expected.values())

    @cached_property
    def _earlier(self) -> list[Case]:
        return earlier_passes(self.case, self.whole_layer)

    @cached_property
    def _periods(self) -> tuple[Case, Case]:
        return periods(self.case, [*self._earlier, self.case])

    def part(self, dataset: Dataset) -> Case:
        """The case whose rows the dataset repeats. The seeded data repeats none, and nor does a small case's."""
        if dataset == SEEDED:
            return self.case
        shorter, longer = self._periods
        return shorter if dataset in (INTEGER, REPEATING_SOONER) else longer

    @property
    def quickest(self) -> Dataset:
        """Seeded data whose rows repeat, if the case is large enough to have any."""
        return SEEDED if self.given or self.part(REPEATING) == self.case else REPEATING

    def _kept(self, what: Hashable, make: Callable[[], Kept]) -> Kept:
        """From the shelf, if an earlier visit to the case left it there."""
        return make() if self.given else self._shelf.get(self.case, (what, self.whole_layer), make)

    def inputs(self, dataset: Dataset) -> Arrays:
        """Those of the dataset's `part`."""
        if self._latest and self._latest[0] == dataset:
            return self._latest[1].inputs
        self._latest, part = None, self.part(dataset)
        make = partial(exact_inputs if dataset.is_exact else real_inputs, part, self.whole_layer, dataset.hard)
        with self._at_work():
            if dataset not in (SEEDED, REPEATING):
                return make()
            is_kept = self._earlier or sum(tensor.size for tensor in part.inputs.values()) <= _WORTH_KEEPING
            return self.given or (self._kept((dataset, "inputs"), make) if is_kept else make())

    def data(self, dataset: Dataset) -> Data:
        """That of the dataset's `part`. Only the latest stays in memory, unless the shelf has room."""
        if not self._latest or self._latest[0] != dataset:
            inputs = self.inputs(dataset)
            with self._at_work():
                self._latest = dataset, self._computed(dataset, inputs)
        return self._latest[1]

    def whole_data(self, dataset: Dataset) -> Data:
        """With its rows repeated to the case's size; the inputs' only if a check may read them."""
        data, tensors = self.data(dataset), self.case.op.tensors()

        def whole(arrays: Arrays) -> Arrays:
            return {name: repeated(v, tensors[name].shape) if name in tensors else v for name, v in arrays.items()}

        if self.part(dataset) == self.case:
            return data
        inputs = {} if type(self.case.op).alternatives is Op.alternatives else whole(data.inputs)
        return Data(inputs, whole(data.expected), data.magnitudes and whole(data.magnitudes))

    @property
    def real(self) -> Data:
        return self.data(SEEDED)

    def _computed(self, dataset: Dataset, inputs: Arrays) -> Data:
        part = self.part(dataset)
        if dataset.is_exact:
            expected = exact_outputs(part, inputs)
            if not dataset.is_thinned or is_small_enough(part, expected):
                return Data(inputs, expected, None)
        if dataset not in (SEEDED, REPEATING):
            return data_for(part, inputs)
        if self.given:
            return chained_data(part, inputs)
        return Data(inputs, *self._kept((dataset, "outputs"), lambda: data_for(part, inputs)[1:]))
