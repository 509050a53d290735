import pytest

from gpubench.backends.kernel import Rounding
from tests.corpus.faulty import FAULTY
from tests.corpus.right import INEXACT, RIGHT


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_kernel_is_caught_and_its_failure_names_the_data(cpu, name):
    failure = FAULTY[name].checked(cpu).verdict.failure
    assert failure and FAULTY[name].said in failure and failure.startswith(("on ", "after ")), failure


@pytest.mark.parametrize("name", FAULTY)
def test_calling_itself_inexact_lets_no_fault_through(cpu, name):
    assert FAULTY[name].checked(cpu, inexact=True).verdict.failure


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(cpu, name):
    checked = RIGHT[name].checked(cpu)
    assert checked.verdict.failure is None and checked.hard_data and checked.rounding is Rounding.ONCE


@pytest.mark.parametrize("name", INEXACT)
def test_an_inexact_kernel_is_told_to_say_so_and_then_passes(cpu, name):
    assert "declare inexact=True" in INEXACT[name].checked(cpu).verdict.failure
    checked = INEXACT[name].checked(cpu, inexact=True)
    assert checked.verdict.failure is None and checked.rounding is Rounding.INEXACT


def test_weights_may_be_packed_once_if_that_is_declared_but_nothing_else_may(cpu):
    assert FAULTY["copies_its_weights_once"].checked(cpu, constant=("w",)).verdict.failure is None
    assert FAULTY["works_in_bind"].checked(cpu, constant=("w",)).verdict.failure
