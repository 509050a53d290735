"""A whole case's inputs with what its reference expects of them."""

from gpubench.measure.data import Data, data_for, exact_inputs, exact_outputs, real_inputs
from gpubench.ops import Case


def real_data(case: Case, whole_layer: bool = False) -> Data:
    return data_for(case, real_inputs(case, whole_layer))


def exact_data(case: Case) -> Data:
    inputs = exact_inputs(case)
    return Data(inputs, exact_outputs(case, inputs), None)
