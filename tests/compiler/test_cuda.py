"""The CUDA backend agrees with NumPy: on a GPU if there is one, and otherwise on a mock of CuPy.

With the mock, NVRTC also compiles each kernel for sm_90.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
from mock_cupy import MockCupy
from plain_rules import assert_as_plain_numpy
from random_models import build_random_mdp
from random_rules import generate_random_rule
from sampling_cases import CASES

import acbook as ac
from acbook import _arrays
from acbook._compiler import backends
from acbook._compiler.backends.cuda import emitter
from acbook._compiler.backends.llvm.executor import LLVMExecutor
from acbook._compiler.ir.ops import Op

pytestmark = pytest.mark.gpu


def compile_to_ptx(source):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings and NVRTC, but no GPU")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_90"])
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0
    nvrtc.nvrtcGetPTX(program, ptx := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


def assert_kernels_compile_with_nvrtc(cupy):
    if isinstance(cupy, MockCupy):
        assert cupy.kernel_sources
        for source in cupy.kernel_sources:
            assert not re.search(r"\bfloat\b", source)
            assert ".entry kernel" in compile_to_ptx(source)


@pytest.mark.parametrize("name", CASES)
def test_resumed_sweep_matches_numpy(name, cupy):
    mdp, policy, theta, choices = CASES[name].build()
    choices |= {"alpha": [0.05, 0.02], "beta": 0.1, "steps": 40, "runs": 35, "box": (theta - 0.1, 9)}
    actual, expected = (
        ac.simulate(mdp, policy, theta, backend=backend, checkpoints=2, **choices).resume(20)
        for backend in ("cupy", "numpy")
    )
    assert actual.backend == "cupy"
    np.testing.assert_allclose(actual.theta, expected.theta, atol=1e-11)
    np.testing.assert_allclose(actual.w, expected.w, atol=1e-11)
    assert_kernels_compile_with_nvrtc(cupy)


@pytest.mark.parametrize("name", ["entropy_bonus", "tdc", "target_network", "clipped_ratio", "adam"])
def test_built_in_rule_and_its_mean_update_match_numpy(name, cupy):
    *model, choices = CASES["ratios"].build()
    choices |= {"rule": getattr(ac.rules, name), "correction": None, "steps": 20, "runs": 3}
    names = "cupy", "numpy"
    thetas = [ac.simulate(*model, alpha=0.1, beta=0.1, backend=backend, **choices).theta for backend in names]
    means = [np.hstack(ac.sample_updates(*model, backend=backend, **choices)) for backend in names]
    np.testing.assert_allclose(*thetas, atol=1e-9)
    np.testing.assert_allclose(*means, atol=1e-9)
    assert_kernels_compile_with_nvrtc(cupy)


@pytest.mark.parametrize("seed", range(25))
def test_random_rule_matches_plain_numpy(seed, cupy):
    rule, _, model, choices = generate_random_rule(seed)
    assert_as_plain_numpy(rule, *model, backend="cupy", **choices)
    assert_kernels_compile_with_nvrtc(cupy)


def test_probe_rejects_single_precision_exponential(cupy, monkeypatch):
    from acbook._compiler.backends.cuda.executor import get_kernel

    backends._compare_with_numpy("cupy")
    get_kernel.cache_clear()
    monkeypatch.setattr(Op.EXP, "info", replace(Op.EXP.info, c="expf({0})"))
    with pytest.raises(ArithmeticError, match="differs from NumPy"):
        backends._compare_with_numpy("cupy")
    get_kernel.cache_clear()


def create_tabular_model(n_states, n_actions):
    mdp = build_random_mdp(1, n_states, n_actions)
    return mdp, ac.Softmax.tabular(mdp), np.zeros(n_states * n_actions)


@pytest.mark.parametrize("has_shared_memory", [True, False])
@pytest.mark.parametrize("lane_count", [2, 8, 32])
@pytest.mark.parametrize("name", ["long-features", "many-actions", "traces", "natural", "replay"])
def test_each_layout_matches_numpy(name, lane_count, has_shared_memory, cupy, monkeypatch):
    from acbook._compiler.backends.cuda.executor import get_kernel

    plan_layout = emitter.plan_layout
    monkeypatch.setattr(
        emitter, "plan_layout", lambda x: (lane_count, plan_layout(x)[1] if has_shared_memory else {})
    )
    get_kernel.cache_clear()
    *model, choices = CASES[name].build()
    choices |= {"alpha": 0.05, "beta": 0.1, "steps": 12, "runs": 19, "checkpoints": 2}
    actual, expected = (ac.simulate(*model, backend=backend, **choices) for backend in ("cupy", "numpy"))
    get_kernel.cache_clear()
    np.testing.assert_allclose(actual.theta, expected.theta, atol=1e-11)
    np.testing.assert_allclose(actual.w, expected.w, atol=1e-11)


@pytest.mark.parametrize(("n_states", "rule"), [(70, "td"), (70, "adam"), (900, "traces")])
def test_large_tables_match_numpy(n_states, rule, cupy, monkeypatch):
    monkeypatch.setattr(_arrays, "TRANSFER_CHUNK_LENGTH", 1000)
    model, alpha = create_tabular_model(n_states, 3), ac.Schedule(0.05, [0.5, 0.7])
    options = {"rule": getattr(ac.rules, rule), "alpha": alpha, "beta": 0.1, "steps": 8, "runs": 3}
    actual, expected = (ac.simulate(*model, backend=backend, **options) for backend in ("cupy", "numpy"))
    np.testing.assert_allclose(actual.theta, expected.theta, atol=1e-9)
    assert_kernels_compile_with_nvrtc(cupy)


def test_resume_moves_between_devices_and_reports_divergence(cupy):
    model, weights = create_tabular_model(5, 3), np.ones((4, 5))
    weights[2] = 1e30
    options = {"alpha": 0.05, "beta": 0.1, "runs": 4, "state_weights": weights}
    expected = ac.simulate(*model, steps=300, backend="numpy", **options)
    actual = ac.simulate(*model, steps=100, backend="cupy", **options).resume(100, backend="numpy")
    actual = actual.resume(100, backend="cupy")
    assert actual.diverged.tolist() == expected.diverged.tolist() == [False, False, True, False]
    np.testing.assert_allclose(
        actual.theta[~actual.diverged, -1], expected.theta[~actual.diverged, -1], atol=1e-11
    )
    with pytest.raises(ValueError, match="outside box"):
        actual.resume(1, box=(1, 2))


def test_auto_selects_a_working_gpu_for_many_runs_that_fit(cupy, monkeypatch):
    monkeypatch.setattr(LLVMExecutor, "get_thread_count", lambda: 16)
    program = backends.build_program(lambda: None, {}).program
    assert backends.select_backend("auto", program, runs=10**7, steps=10**7) == "cupy"
    assert backends.select_backend("auto", program, runs=1, steps=10**13) == "numba"
    assert backends.select_backend("auto", program, runs=10**7, steps=10**7, byte_count=2**40) == "numba"
    monkeypatch.setattr(backends, "probe_backend", {"cupy": RuntimeError("no NVRTC")}.get)
    assert backends.select_backend("auto", program, runs=10**7, steps=10**7) == "numba"
