"""Optimisations of long vectors preserve results: sparse traces, padding, and recomputed segments."""

import platform

import numpy as np
import pytest
from plain_rules import assert_as_plain_numpy
from random_models import build_random_mdp
from random_rules import generate_random_rule

import acbook as ac
from acbook._compiler.backends.llvm import executor, jit, sparse_traces
from acbook._compiler.tracing import elementwise

pytestmark = pytest.mark.backend_agreement


@pytest.fixture
def empty_kernel_cache():
    executor.get_kernel.cache_clear()
    yield
    executor.get_kernel.cache_clear()


def create_tabular_model(S, A, gamma=0.8):
    mdp = build_random_mdp(1, S, A, gamma=gamma)
    return mdp, ac.Softmax.tabular(mdp), np.zeros(S * A)


def assert_backends_agree(model, **options):
    expected, actual = (
        ac.simulate(*model, alpha=0.1, beta=0.2, backend=b, **options) for b in ("numpy", "numba")
    )
    for name in ("theta", "w"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-11)
    for name in expected.memory:
        np.testing.assert_allclose(actual.memory[name], expected.memory[name], rtol=1e-9)


@pytest.mark.parametrize(("S", "A"), [(256, 2), (263, 3), (1030, 2), (259, 11), (257, 19)])
@pytest.mark.parametrize(("sampling", "gamma"), [("restart", 0.8), ("restart", 0.97), ("unbroken", 0.8)])
def test_sparse_trace_updates_match_dense_numpy(S, A, sampling, gamma, monkeypatch, empty_kernel_cache):
    trace_loops, find = [], sparse_traces.find_trace_loops
    monkeypatch.setattr(
        sparse_traces,
        "find_trace_loops",
        lambda program: trace_loops.append(find(program)) or trace_loops[-1],
    )
    start = np.random.default_rng(0).normal(size=S) * (np.arange(S) % 100 == 99)
    options = {
        "rule": ac.rules.traces,
        "memory": {"z_w": start},
        "sampling": sampling,
        "steps": 150,
        "runs": 3,
    }
    assert_backends_agree(create_tabular_model(S, A, gamma), **options)
    assert sorted(map(min, trace_loops[-1].values())) == ["p.z_theta", "p.z_w"]


@pytest.mark.parametrize("S", [257, 271])
def test_sparse_trace_with_unpadded_constant_matches_numpy(S):
    rates = np.linspace(0.5, 1, S)

    def rule(p, x, alpha, beta):
        p.z = 0.7 * x.carry * p.z + x.phi
        p.z[-1] += x.action == 0
        p.w += beta * ac.rules.td_error(p, x) * (rates * p.z)

    assert_backends_agree(create_tabular_model(S, 2), rule=rule, memory={"z": "w"}, steps=300, runs=3)


@pytest.mark.parametrize("seed", range(30))
def test_random_rule_with_sparse_traces_matches_plain_numpy(seed, monkeypatch):
    rule, _, model, choices = generate_random_rule(seed)

    def apply_rule_with_trace(p, x, alpha, beta):
        p.z = np.where(x.action == 0, 0, 0.5) * p.z + x.psi
        p.theta -= 0.1 * p.z
        if seed % 2:
            rule(p, x, alpha, beta)

    monkeypatch.setattr(sparse_traces, "MIN_SPARSE_LENGTH", 1)
    choices["memory"]["z"] = "theta"
    assert_as_plain_numpy(apply_rule_with_trace, *model, backend="numba", steps=8, **choices)


@pytest.mark.parametrize("seed", range(200, 240))
def test_random_rule_with_recomputed_segments_matches_plain_numpy(seed, monkeypatch):
    rule, text, model, choices = generate_random_rule(seed)
    print(text)
    monkeypatch.setattr(elementwise, "MIN_LENGTH_RATIO", 0)
    assert_as_plain_numpy(rule, *model, backend="numba" if seed % 2 else "numpy", steps=3, **choices)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize(("S", "A"), [(5, 2), (13, 5), (9, 11), (7, 19)])
def test_tabular_adam_matches_plain_numpy(S, A, backend):
    model, adam = create_tabular_model(S, A), ac.rules.adam
    memory = {"m": np.zeros(S * A), "v": np.zeros(S * A), "mass1": 0, "mass2": 0}
    assert_as_plain_numpy(adam, *model, backend=backend, steps=12, memory=memory, constants=adam.constants)


@pytest.mark.parametrize("segment_count", [1, 2])
def test_long_expression_chain_does_not_expand_exponentially(segment_count):
    def rule(p, x, alpha, beta):
        for _ in range(40):
            p.w = 0.5 * (p.w + np.tanh(p.w + x.phi - (x.phi_next if segment_count == 2 else 0)))

    assert_backends_agree(create_tabular_model(9, 10), rule=rule, critic=ac.Compatible("td"), steps=3, runs=2)


def evaluate_compiled_function(function, values):
    def rule(p, x, alpha, beta):
        p.result = function(p.values)

    memory = {"values": values, "result": np.zeros(len(values))}
    options = {"alpha": 0, "beta": 0, "steps": 1, "runs": 1, "backend": "numba"}
    return ac.simulate(*create_tabular_model(3, 2), rule=rule, memory=memory, **options).memory["result"][
        0, -1
    ]


@pytest.fixture(params=["this processor", "the oldest x86-64"])
def processor(request, monkeypatch, empty_kernel_cache):
    if request.param != "this processor":
        if platform.machine() != "x86_64":
            pytest.skip("needs x86-64")
        monkeypatch.setattr(jit.llvm, "get_host_cpu_name", lambda: "x86-64")
        monkeypatch.setattr(jit.llvm, "get_host_cpu_features", jit.llvm.FeatureMap)


def test_exponential_is_within_eight_ulps(processor):
    """A rule's exponential squares that of half its argument, which doubles the error."""
    rng = np.random.default_rng(0)
    x = np.r_[0, rng.uniform(-700, 709, 50_000), rng.uniform(-2, 2, 50_000)]
    actual = evaluate_compiled_function(np.exp, x)
    np.testing.assert_array_max_ulp(actual, np.exp(x), 8)
    assert actual[0] == 1


@pytest.mark.parametrize("rule", [ac.rules.adam, ac.rules.traces])
def test_results_are_independent_of_vector_width(rule, processor):
    assert_backends_agree(create_tabular_model(259, 3), rule=rule, steps=40, runs=9)
