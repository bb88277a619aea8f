"""Checks gradients against central differences, for any function of any pytree."""

from jaxdl.gradcheck.checks import (
    assert_gradients,
    check_function,
    check_gradients,
    check_pretrain_layer,
    check_vjp,
)
from jaxdl.gradcheck.report import Failure, LeafReport, PrecisionDrop, Report

__all__ = [
    "Failure",
    "LeafReport",
    "PrecisionDrop",
    "Report",
    "assert_gradients",
    "check_function",
    "check_gradients",
    "check_pretrain_layer",
    "check_vjp",
]
