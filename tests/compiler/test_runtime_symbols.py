"""A compiled kernel references only symbols that are bound before it is called."""

import ctypes
import platform
import re

import numpy as np
import pytest
from llvmlite import binding as llvm
from sampling_cases import CASES

import acbook as ac
from acbook._compiler import backends
from acbook._compiler.backends.llvm import executor, jit


def call_library_functions(p, x, alpha, beta):
    """LLVM would rewrite some of these as sincos, exp2 and exp10."""
    delta = ac.rules.td_error(p, x)
    p.w += beta * (np.sin(p.w) + np.cos(p.w) + np.tanh(p.w) + np.floor(p.w) + np.expm1(-abs(p.w)))
    p.theta += (
        alpha * (2.0**delta + 10.0**delta + delta % 3 + np.log1p(delta**2) + np.log(2 + delta**2)) * x.psi
    )


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="cross-compiles with the x86 target"
)
@pytest.mark.parametrize(
    "triple", ["x86_64-unknown-linux-gnu", "x86_64-apple-darwin", "x86_64-pc-windows-msvc"]
)
def test_kernel_calls_only_bound_symbols(triple, monkeypatch):
    sources = []
    monkeypatch.setattr(
        executor, "compile_module", lambda text: sources.append(text) or jit.compile_module(text)
    )
    executor.get_kernel.cache_clear()
    *model, choices = CASES["tabular"].build()
    ac.simulate(
        *model,
        rule=call_library_functions,
        alpha=1e-4,
        beta=0.01,
        steps=1,
        runs=2,
        backend="numba",
        **choices,
    )
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu="x86-64", opt=2, codemodel="small")
    # Windows probes every stack frame above this size, which is 4 KiB by default.
    source = sources[-1].replace(
        '"min-legal-vector-width"', '"stack-probe-size"="16" "min-legal-vector-width"'
    )
    assembly = machine.emit_assembly(llvm.parse_assembly(source))
    called = set(re.findall(r"callq\s+(\w+)", assembly))
    called = {name.removeprefix("_") for name in called} if "darwin" in triple else called
    platform_symbols = jit.WINDOWS_SYMBOLS if "windows" in triple else set()
    assert {"pow", "tanh", "fmod"} | platform_symbols <= called <= jit.RUNTIME_SYMBOLS | platform_symbols


@pytest.mark.backend_agreement
def test_bound_symbols_compute_the_library_functions():
    *model, choices = CASES["tabular"].build()
    choices |= {"rule": call_library_functions, "alpha": 1e-9, "beta": 0.01, "steps": 5, "runs": 9}
    actual, expected = (ac.simulate(*model, backend=backend, **choices) for backend in ("numba", "numpy"))
    np.testing.assert_allclose(actual.w, expected.w, rtol=1e-12)
    np.testing.assert_allclose(actual.theta, expected.theta, rtol=1e-12)
    tanh = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(llvm.address_of_symbol("tanh"))
    assert tanh(0.5) == pytest.approx(np.tanh(0.5))


def test_missing_symbol_fails_the_probe(monkeypatch):
    monkeypatch.setattr(jit, "RUNTIME_SYMBOLS", jit.RUNTIME_SYMBOLS | {"no_such_function"})
    jit.bind_runtime_symbols.cache_clear()
    executor.get_kernel.cache_clear()
    assert "does not export no_such_function" in str(backends.probe_backend.__wrapped__("numba"))
