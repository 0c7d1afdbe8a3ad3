"""Fields, Jacobians and fixed points of nonlinear rules, against 150-digit arithmetic."""

from itertools import product

import hard_models
import numpy as np
import pytest
from random_models import build_random_mdp
from rule_oracle import RuleOracle, solve

import acbook as ac
from acbook.rules import td, td_error


def apply_exponential_weights(p, x, alpha, beta):
    p.theta += alpha * (np.exp(td_error(p, x) / 0.3) * x.psi - 0.1 * p.theta)
    td(p, x, 0, beta)


def apply_expectile_critic(p, x, alpha, beta):
    delta = td_error(p, x)
    p.theta += alpha * np.minimum(np.exp(3 * delta), 2.0) * x.psi
    p.w += beta * np.where(delta > 0, 0.9, 0.1) * delta * x.phi


def apply_risk_sensitive_critic(p, x, alpha, beta):
    delta = td_error(p, x)
    p.theta += alpha * np.sin(delta) * x.psi
    p.w += beta * np.expm1(0.5 * delta) * x.phi


def apply_symlog_critic(p, x, alpha, beta):
    delta = td_error(p, x)
    p.theta += alpha * x.rho * delta * x.psi
    p.w += beta * x.rho * np.sign(delta) * np.log1p(abs(delta)) * x.phi


def apply_gradient_norm_clipping(p, x, alpha, beta):
    gradient = td_error(p, x) * x.psi
    td(p, x, 0, beta)
    p.theta += alpha * gradient / np.maximum(1.0, np.sqrt(gradient @ gradient) / 0.2)


def apply_normalised_advantage(p, x, alpha, beta):
    delta = td_error(p, x)
    p.theta += alpha * (delta - p.mean) / np.sqrt(p.variance + 1e-8) * x.psi
    p.w += beta * delta * x.phi
    p.variance += beta * ((delta - p.mean) ** 2 - p.variance)
    p.mean += 0.5 * beta * (delta - p.mean)


def apply_cacla(p, x, alpha, beta):
    before = p.w @ x.phi
    td(p, x, 0, beta)
    p.theta += alpha * (p.w @ x.phi > before) * x.psi


def apply_tanh_critic(p, x, alpha, beta):
    v, v_next = 20 * np.tanh(p.w @ x.phi), 20 * np.tanh(p.w @ x.phi_next)
    delta = x.reward + x.gamma * v_next - v
    p.theta += alpha * delta * x.psi
    p.w += beta * delta * (1 - (v / 20) ** 2) * x.phi


def apply_munchausen(p, x, alpha, beta):
    x.reward = x.reward + 0.3 * np.clip(x.log_pi, -0.8, 0) + 0.1 * x.entropy**2
    td(p, x, alpha, beta)
    p.theta += alpha * np.cos(p.w @ x.phi) * x.entropy_gradient


def apply_implicit_td(p, x, alpha, beta):
    td(p, x, alpha / (1 + beta), beta / (1 + beta * (x.phi @ x.phi)))
    p.theta += alpha * td_error(p, x) ** 3 * x.psi


def apply_truncated_ratios(p, x, alpha, beta):
    delta = td_error(p, x)
    p.theta += alpha * x.rho**0.7 * np.tanh(delta) * x.psi
    p.w += beta * np.minimum(x.rho, 1.0) * delta * x.phi


def apply_max_norm_regulariser(p, x, alpha, beta):
    td(p, x, alpha / (1 + np.max(p.theta**2)), beta)
    p.w -= 0.01 * beta * np.max(abs(p.w)) * p.w


def apply_multiplicative_memory(p, x, alpha, beta):
    delta = td_error(p, x)
    td(p, x, alpha / p.scale, beta)
    p.scale = p.scale * np.exp(beta * (np.log(1 + delta**2) - np.log(p.scale)))


def apply_lagrange_multiplier(p, x, alpha, beta):
    x.reward = x.reward - p.price * (x.action == 0)
    td(p, x, alpha, beta)
    p.price = np.maximum(p.price + beta * ((x.action == 0) - 0.1 - 0.5 * p.price), 0.0)


RULES = {
    apply_exponential_weights: {},
    apply_expectile_critic: {},
    apply_risk_sensitive_critic: {},
    apply_symlog_critic: {},
    apply_gradient_norm_clipping: {},
    apply_normalised_advantage: {"mean": 0.0, "variance": 1.0},
    apply_cacla: {},
    apply_tanh_critic: {},
    apply_munchausen: {},
    apply_implicit_td: {},
    apply_truncated_ratios: {},
    apply_max_norm_regulariser: {},
    apply_multiplicative_memory: {"scale": 1.0},
    apply_lagrange_multiplier: {"price": 0.0},
}


def build_tabular_problem():
    mdp = build_random_mdp(3, 3, 2, 0.8, terminal=1)
    return mdp, ac.Softmax.tabular(mdp), {}


def build_rare_states_problem():
    """The last state of the queue has a probability below 1e-9."""
    mdp = hard_models.build_birth_death_mdp(
        [1e-3, 4e-4], np.sin(np.arange(8.0)).reshape(4, 2), 0.5, start=[1, 0, 0, 0]
    )
    return mdp, ac.Softmax.grouped(mdp, [0, 0, 1, 1]), {}


def build_off_policy_problem():
    """Nine actions and nine parameters are too many to unroll, so the compiled rule has loops."""
    rng = np.random.default_rng(1)
    mdp = ac.MDP(np.eye(2)[rng.integers(2, size=(2, 9))], rng.normal(size=(2, 9)), 0.6)
    choices = {"critic": [[1.0], [0.8]], "behaviour": rng.dirichlet(np.full(9, 20), 2)}
    return mdp, ac.Softmax(rng.normal(size=(2, 9, 9)) / 3), choices


def assert_rows_close(actual, expected, tolerance):
    expected = np.atleast_2d(expected).astype(float)
    assert np.all(abs(actual - expected) <= tolerance * abs(expected).max(axis=1, keepdims=True) + 1e-30)


LOOP_RULES = [
    apply_gradient_norm_clipping,
    apply_munchausen,
    apply_truncated_ratios,
    apply_max_norm_regulariser,
]


@pytest.mark.parametrize(
    ("rule", "build_problem"),
    [
        *product(RULES, [build_tabular_problem, build_rare_states_problem]),
        *product(LOOP_RULES, [build_off_policy_problem]),
    ],
)
def test_fixed_point_and_jacobians_match_high_precision(rule, build_problem):
    mdp, policy, choices = build_problem()
    choices |= {"rule": rule, "memory": RULES[rule]}
    field, oracle = ac.MeanField(mdp, policy, **choices), RuleOracle(mdp, policy, **choices)
    theta, K = np.cos(np.arange(policy.n_params) ** 2) / 2, policy.n_params
    z = field.fixed_point(theta)
    updates, L = oracle.compute_field(np.append(theta, z)), oracle.compute_jacobian(np.append(theta, z))
    assert_rows_close(field.actor(theta), updates[:K], 1e-9)
    assert_rows_close(field.jacobian(theta), L, 1e-9)

    rows = K + np.flatnonzero(L[K:].astype(float).round(30).any(axis=1))
    assert abs(solve(L[np.ix_(rows, rows)], updates[rows])).max() < 1e-10 * abs(z).max()
    sensitivity = np.array([solve(L[np.ix_(rows, rows)], -column) for column in L[rows, :K].T]).T
    assert_rows_close(field.slow_jacobian(theta), L[:K, :K] + L[:K, rows] @ sensitivity, 1e-8)


def build_exponential_rule(rate, decay=0.1):
    def rule(p, x, alpha, beta):
        p.theta += alpha * (np.exp(rate * td_error(p, x)) * x.psi - decay * p.theta)
        td(p, x, 0, beta)

    return rule


@pytest.mark.parametrize(("rate", "expected"), [(1, -0.3223), (2, -1.25)])
def test_exponential_of_td_error_with_large_values_has_exact_jacobian(rate, expected):
    model, rule = ac.examples.stay_or_go(0.99), build_exponential_rule(rate)
    field = ac.MeanField(*model, rule=rule)
    assert not field.is_equilibrium(0)
    assert field.jacobian(0)[0, 1] == pytest.approx(expected, rel=3e-3)
    assert_rows_close(
        field.jacobian(0), RuleOracle(*model, rule).compute_jacobian([0, *field.fixed_point(0)]), 1e-10
    )


def test_exponential_of_td_error_has_a_stable_equilibrium():
    model, rule = ac.examples.stay_or_go(0.99), build_exponential_rule(1)
    field = ac.MeanField(*model, rule=rule)
    theta = field.equilibrium(0)
    assert (
        abs(RuleOracle(*model, rule).compute_field(np.append(theta, field.fixed_point(theta)))).max() < 1e-11
    )
    assert field.critical_ratio(theta) == np.inf
    assert field.eigenvalues(theta, 1)[-1] == pytest.approx(-0.0053, abs=5e-5)
    assert field.stationary_covariance(theta, 1)[0, 0] == pytest.approx(0.0530, abs=5e-5)


def test_steep_exponential_is_not_a_kink():
    model, rule = ac.examples.stay_or_go(), build_exponential_rule(1 / 0.3, decay=0)
    field = ac.MeanField(*model, rule=rule)
    assert_rows_close(
        field.jacobian(0), RuleOracle(*model, rule).compute_jacobian([0, *field.fixed_point(0)]), 1e-10
    )


def test_cacla_depends_on_the_sign_of_the_critic_update():
    model = ac.examples.stay_or_go()
    field = ac.MeanField(*model, rule=apply_cacla)
    assert field.actor(0) == pytest.approx(
        5 / 29
    )  # home has probability 20 / 29, and only "go" has delta > 0
    assert not field.is_equilibrium(0)
    samples = ac.sample_updates(
        *model, 0, rule=apply_cacla, w=field.fixed_point(0), steps=500, burn_in=20, runs=200
    ).actor
    assert abs(samples.mean() - 5 / 29) < 5 * samples.std() / np.sqrt(200)
