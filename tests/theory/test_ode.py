"""The ODE solvers against closed-form solutions and SciPy, and their limits on steps and memory."""

import tracemalloc

import numpy as np
import pytest
from random_models import build_random_mdp, build_random_policy
from scipy import linalg

import acbook as ac
from acbook._numerics.ode import solve_ode

TIMES = np.linspace(0, 30, 61)


def solve_unbounded_ode(field, start, **options):
    return solve_ode(field, np.array(start), TIMES, np.array([[-np.inf], [np.inf]]), options, 1000)[1]


@pytest.mark.parametrize("seed", range(12))
def test_collocation_solves_stiff_oscillating_and_growing_linear_systems(seed):
    rng = np.random.default_rng(seed)
    frequency = rng.uniform(0.1, 20)
    oscillator = [[0.05 * (seed % 3), frequency], [-frequency, 0]]
    rates = linalg.block_diag(oscillator, -(10.0 ** rng.uniform(0, 6)), -0.01)
    mixing, units = np.eye(4) + rng.normal(size=(4, 4)) / 4, 10.0 ** rng.uniform(-1, 6, 4)
    M, x = units[:, None] * (mixing @ rates @ np.linalg.inv(mixing)) / units, units * rng.normal(size=4)
    expected = np.array([mixing @ linalg.expm(rates * t) @ np.linalg.solve(mixing, x / units) for t in TIMES])

    def compute_batched_field(x):
        assert x.ndim == 3, "LSODA took over from collocation"
        return x @ M.T

    assert (
        abs(solve_unbounded_ode(compute_batched_field, x) / units - expected).max()
        < 1e-6 * abs(expected).max()
    )


def test_logistic_equation_escape_time_from_its_unstable_equilibrium():
    path = solve_unbounded_ode(lambda x: x * (1 - x), [1e-7], atol=1e-16)
    np.testing.assert_allclose(path[:, 0], 1 / (1 + (1e7 - 1) * np.exp(-TIMES)), rtol=1e-6)


@pytest.mark.parametrize("ratio", [0, 0.01, 1, 10])
def test_cycling_flow_matches_scipy(ratio):
    field, arguments = ac.MeanField(*ac.examples.cycling()), {"ratio": ratio, "times": TIMES}
    t, theta, w = field.flow(1, [0, 0], **arguments)
    expected = field.flow(1, [0, 0], method="DOP853", rtol=1e-11, **arguments)
    assert theta[0] == 1 and (t == TIMES).all()
    np.testing.assert_allclose(theta, expected.theta, atol=1e-6)
    np.testing.assert_allclose(w, expected.w, atol=1e-6)


def test_field_with_a_kink_is_solved():
    expected = np.where(TIMES < 9.3, 10.3 - TIMES, np.exp(9.3 - TIMES))
    np.testing.assert_allclose(
        solve_unbounded_ode(lambda x: -x.clip(-1, 1), [10.3])[:, 0], expected, atol=1e-6
    )


def test_finite_time_blow_up_is_refused():
    with pytest.raises(ac.NoAnswer):
        solve_unbounded_ode(lambda x: x**2, [1.0])


def test_discontinuous_field_is_refused_after_few_evaluations():
    calls = []
    with pytest.raises(ac.NoAnswer, match=r"discontinuous|solver failed"):
        solve_unbounded_ode(lambda x: calls.append(1) or -np.sign(x), [1.0])
    assert len(calls) < 10_000


def test_sign_of_td_error_stalls_the_flow():
    def apply_sign_td(p, x, alpha, beta):
        p.w += beta * np.sign(ac.rules.td_error(p, x)) * x.phi

    with pytest.raises(ac.NoAnswer, match="discontinuous"):
        ac.MeanField(*ac.examples.stay_or_go(), rule=apply_sign_td).flow(0, [0, 0], ratio=0, times=[100])


def test_unknown_method_is_named():
    with pytest.raises(ValueError, match="got 'euler'"):
        solve_unbounded_ode(np.negative, [1.0], method="euler")


@pytest.mark.parametrize("options", [{}, {"method": "LSODA"}])
def test_flows_follow_the_scales_of_features_and_rewards(options):
    mdp, policy = ac.examples.cycling()
    field = ac.MeanField(mdp, policy)
    large_features = ac.MeanField(mdp, ac.Softmax(1e10 * policy.features, policy.offset))
    actual = large_features.slow_flow(0.5e-10, times=[1e-20], **options)
    np.testing.assert_allclose(1e10 * actual.theta, field.slow_flow(0.5, times=[1]).theta, rtol=1e-6)

    arguments = {"w": np.zeros(mdp.n_states), "ratio": 0, "times": [1, 30]}
    actual = ac.MeanField(mdp.replace(R=1e-12 * mdp.R), policy).flow(0.5, **arguments, **options)
    np.testing.assert_allclose(1e12 * actual.w, field.flow(0.5, **arguments).w, rtol=1e-6)


@pytest.mark.parametrize("rule", [None, ac.rules.td])
@pytest.mark.parametrize(("n_states", "time_count"), [(2, 300_000), (140, 2)])
def test_flow_stays_within_the_memory_limit(rule, n_states, time_count, monkeypatch):
    mdp = build_random_mdp(0, n_states, 4)
    policy, theta = build_random_policy(0, mdp, 2)
    field = ac.MeanField(mdp, policy, np.random.default_rng(0).normal(size=(n_states, 2)), rule=rule)
    monkeypatch.setattr(ac.limits, "MAX_MEMORY_BYTES", 64 * 2**20)
    tracemalloc.start()
    try:
        field.flow(theta, [0, 0], ratio=1, times=np.linspace(0, 0.1, time_count))
        assert tracemalloc.get_traced_memory()[1] < ac.limits.MAX_MEMORY_BYTES
    finally:
        tracemalloc.stop()
    with pytest.raises(ac.NoAnswer, match="MAX_MEMORY_BYTES"):
        field.flow(theta, [0, 0], ratio=1, times=np.linspace(0, 1, 10**6))
