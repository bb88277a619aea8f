"""The planted bugs of experiments/gradcheck_mutants.py."""

import pytest

from experiments import gradcheck_mutants as study
from jaxdl.gradcheck import check_function

FIRST_OF_EACH_OP = list({mutant.op: mutant for mutant in reversed(study.MUTANTS)}.values())


@pytest.mark.parametrize(
    "mutant",
    [
        pytest.param(m, id=str(m), marks=[] if m in FIRST_OF_EACH_OP else [pytest.mark.slow])
        for m in study.MUTANTS
    ],
)
def test_a_planted_bug_is_located(mutant):
    report = check_function(study.loss_through(mutant.op, mutant), study.arguments(mutant.op))
    assert study.is_located(mutant, report)


@pytest.mark.slow
def test_no_false_alarm_on_100_seeds():
    assert [seed for seed in range(100) if not study.check_correct_network(seed)] == []
