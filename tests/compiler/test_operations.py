"""The columns of the operation table agree with its ufuncs."""

import ctypes
import ctypes.util

import numpy as np
import pytest
from plain_rules import create_assignment_rule

import acbook as ac
from acbook._compiler.ir.ops import Op

POINTS = np.array([[0.3, 1.7, 2.4], [0.8, 0.6, 1.1]])
MODEL = *ac.examples.stay_or_go(), 0


@pytest.mark.parametrize("op", [op for op in Op if op.info.ufunc and op.info.partials], ids=str)
def test_partial_derivatives_match_central_differences(op):
    ufunc = op.info.ufunc
    operands = POINTS[: ufunc.nin]
    for derivative, shift in zip(op.info.partials, 1e-6 * np.eye(ufunc.nin)[..., None], strict=True):
        expected = (ufunc(*operands + shift) - ufunc(*operands - shift)) / 2e-6
        np.testing.assert_allclose(1.0 * derivative(*operands, ufunc(*operands)), expected, atol=1e-8)


@pytest.mark.parametrize("op", [op for op in Op if op.info.ufunc and op.info.switching_function], ids=str)
def test_switching_function_vanishes_exactly_at_kinks_and_jumps(op):
    x = np.arange(-12, 13) / 4
    others = [np.full_like(x, 1.0)] * (op.info.ufunc.nin - 1)
    below, z, above = (1.0 * op.info.ufunc(x + shift, *others) for shift in (-1 / 64, 0, 1 / 64))
    np.testing.assert_array_equal(op.info.switching_function(x, *others, z) == 0, below + above != 2 * z)


@pytest.mark.parametrize("op", [op for op in Op if op.info.libm_symbol], ids=str)
def test_libm_symbol_computes_the_ufunc(op):
    function = getattr(ctypes.CDLL(ctypes.util.find_library("m") or "ucrtbase"), op.info.libm_symbol)
    function.restype = ctypes.c_double
    operands = POINTS[: op.info.ufunc.nin, 1]
    assert function(*map(ctypes.c_double, operands)) == pytest.approx(op.info.ufunc(*operands), rel=1e-14)


@pytest.mark.parametrize(("backend", "runs"), [("numpy", 1), ("numba", 1), ("numba", 9)])
@pytest.mark.parametrize("function", [np.sin, np.cos, np.log1p, np.expm1])
@pytest.mark.parametrize("length", [5, 37])
def test_transcendental_function_is_accurate_on_short_and_long_vectors(length, function, backend, runs):
    y = np.geomspace(1e-20, 300, length)
    rule = create_assignment_rule("y", lambda p, x: function(p.y))
    result = ac.simulate(
        *MODEL, rule=rule, memory={"y": y}, alpha=0, beta=0, steps=1, runs=runs, backend=backend
    )
    np.testing.assert_allclose(result.memory["y"][-1, 1], function(y), rtol=1e-14)
