"""The fixed point of a rule's critic: where its ODE ends, checked by its residual, at any size."""

import hard_models
import numpy as np
import pytest
from scipy import optimize, sparse

import acbook as ac
from acbook.rules import td, td_error

STAY_OR_GO = ac.examples.stay_or_go()


def solve_memory(compute_velocity, initial_value):
    """The fixed point of ``u' = compute_velocity(u, v(S))`` beside a TD critic."""

    def rule(p, x, alpha, beta):
        p.u += beta * compute_velocity(p.u, p.w @ x.phi)
        td(p, x, alpha, beta)

    return ac.MeanField(*STAY_OR_GO, rule=rule, memory={"u": initial_value}).fixed_point(0)[-1]


@pytest.mark.parametrize(
    ("compute_velocity", "initial_value", "expected"),
    [
        (lambda u, v: (v > 10) * (0.5 - u), 0, 0.5),
        (lambda u, v: (v > 100) * (0.5 - u), 0.2, 0.2),
        (lambda u, v: 1 - np.exp(u), 0, 0),
        (lambda u, v: 1 - np.exp(u), 3, 0),
        (lambda u, v: u * (1 - u), 1e-6, 1),
        (lambda u, v: u * (1 - u), 0, 0),
        (lambda u, v: 1e-7 * u * (1 - u), 1e-4, 1),
        (lambda u, v: 10 - u - 9 * np.maximum(1 - abs(u - 3), 0), 0, 2.8),
        (lambda u, v: 1e-6 * np.sin(1e6 * u), 1.5e-6, np.pi * 1e-6),
        (lambda u, v: u - 2, 0, 2),  # affine, so the unstable fixed point is returned
    ],
)
def test_memory_converges_where_its_ode_ends(compute_velocity, initial_value, expected):
    assert solve_memory(compute_velocity, initial_value) == pytest.approx(expected, rel=1e-9, abs=1e-14)


@pytest.mark.parametrize(
    "compute_velocity",
    [lambda u, v: np.exp(-u), lambda u, v: 1 + u**2, lambda u, v: np.sign(1 - u), lambda u, v: v],
)
def test_memory_without_a_root_is_refused(compute_velocity):
    with pytest.raises(ac.NoAnswer):
        solve_memory(compute_velocity, 0)


def apply_reward_average_gain(p, x, alpha, beta):
    delta = td_error(p, x) - p.gain
    p.gain += beta * (x.reward - p.gain)
    p.theta += alpha * delta * x.psi
    p.w += beta * delta * x.phi


@pytest.mark.parametrize("model", [STAY_OR_GO, (hard_models.build_queue(30, (0.75, 0.9)), None)])
@pytest.mark.parametrize("rule", [apply_reward_average_gain, ac.rules.differential])
def test_average_reward_rules_conserve_the_level_of_the_values(model, rule):
    mdp, policy = model[0], model[1] or ac.Softmax.grouped(model[0], np.zeros(30))
    theta = np.zeros(policy.n_params)
    field = ac.MeanField(mdp, policy, objective="average", rule=rule)
    closed_form = ac.MeanField(mdp, policy, objective="average")
    for name in ("actor", "fixed_point", "slow_jacobian"):
        np.testing.assert_allclose(
            getattr(field, name)(theta), getattr(closed_form, name)(theta), 1e-7, 1e-12
        )
    increments = 1e-5 * np.eye(len(theta))
    differences = (closed_form.actor(theta + increments) - closed_form.actor(theta - increments)).T / 2e-5
    np.testing.assert_allclose(field.slow_jacobian(theta), differences, 1e-6)


def test_gain_that_averages_rewards_on_stay_or_go():
    field = ac.MeanField(*STAY_OR_GO, objective="average", rule=apply_reward_average_gain)
    assert field.actor(0) == pytest.approx(2 / 9)


def test_random_walk_along_a_conserved_direction_has_no_stationary_covariance():
    field = ac.MeanField(
        *STAY_OR_GO, objective="average", sampling=[2 / 3, 1 / 3], rule=apply_reward_average_gain
    )
    with pytest.raises(ac.NoAnswer, match="not asymptotically stable"):
        field.tracking(0)


def test_tuned_temperature_is_refused_by_name_and_its_flow_converges():
    def rule(p, x, alpha, beta):
        td(p, x, alpha, beta)
        p.theta += alpha * p.tau * x.entropy_gradient
        p.tau += 20 * beta * (0.98 * np.log(2) - x.entropy)

    mdp = ac.MDP(np.ones((1, 2, 1)), [[0, 1]], 0.9)
    field = ac.MeanField(mdp, ac.Softmax([[[0], [1]]]), rule=rule, memory={"tau": 1})
    with pytest.raises(ac.NoAnswer, match=r"update of p\.tau is not 0"):
        field.equilibrium(0.3)
    flow = field.flow(0.3, [0], ratio=1, times=[300])
    assert (flow.theta.item(), flow.memory["tau"].item()) == pytest.approx((0.335358, 2.981887), abs=1e-6)


def test_tracking_error_excludes_the_memory():
    def rule(p, x, alpha, beta):
        p.log += beta * (td_error(p, x) ** 2 - p.log)
        td(p, x, alpha, beta)

    actual = ac.MeanField(*STAY_OR_GO, [[2], [1]], rule=rule, memory={"log": 0}).tracking(0)
    expected = ac.MeanField(*STAY_OR_GO, [[2], [1]]).tracking(0)
    assert actual.noise == pytest.approx(1.32, abs=5e-3) and actual.noise == pytest.approx(expected.noise)
    np.testing.assert_allclose(actual.lag, expected.lag)


@pytest.mark.parametrize("rare_probability", [1e-4, 1e-14, 1e-30])
def test_weight_that_only_a_rare_state_determines_is_solved_or_refused(rare_probability):
    mdp = ac.MDP(np.eye(2)[:, None], [[1], [2]], 0.5, start=[1 - rare_probability, rare_probability])
    field = ac.MeanField(mdp, ac.Softmax.tabular(mdp), [[1, 1], [1, -1]], rule=td)
    if rare_probability > 1e-8:
        np.testing.assert_allclose(field.fixed_point([0, 0]), [3, -1])
    else:
        with pytest.raises(ac.NoAnswer, match="float64"):
            field.fixed_point([0, 0])


def test_nonlinear_critic_is_solved_in_a_very_rare_state():
    def rule(p, x, alpha, beta):
        p.w += beta * np.expm1(td_error(p, x)) * x.phi

    rows = [(s, 0, s, 0.5, reward) for s in (0, 1) for reward in (0, 1 + s)]
    mdp = ac.MDP.from_transitions(rows, gamma=0.5).replace(start=[1, 1e-20])
    expected = [optimize.brentq(lambda v, r=r: np.exp(-v / 2) * (1 + np.exp(r)) - 2, 0, 9) for r in (1, 2)]
    np.testing.assert_allclose(
        ac.MeanField(mdp, ac.Softmax.tabular(mdp), rule=rule).fixed_point([0, 0]), expected
    )


def build_sparse_mdp(n_states):
    rng = np.random.default_rng(0)
    P = sparse.eye_array(n_states, format="csr")[rng.integers(n_states, size=2 * n_states)]
    return ac.MDP(P, rng.normal(size=(n_states, 2)), 0.95)


@pytest.mark.parametrize(("rule", "n_states"), [(td, 10_000), (ac.rules.tdc, 1_200)])
def test_tabular_rule_needs_no_dense_jacobian(rule, n_states):
    mdp = build_sparse_mdp(n_states)
    policy, theta = ac.Softmax.tabular(mdp), np.sin(np.arange(2 * n_states))
    expected = ac.MeanField(mdp, policy).actor(theta)
    np.testing.assert_allclose(ac.MeanField(mdp, policy, rule=rule).actor(theta), expected, 1e-6, 1e-14)


def test_large_critic_with_a_conserved_quantity_keeps_it():
    mdp = hard_models.build_river_swim(120)
    policy, theta = ac.Softmax.tabular(mdp), np.zeros(240)
    actual = ac.MeanField(mdp, policy, objective="average", rule=ac.rules.differential).fixed_point(theta)
    np.testing.assert_allclose(
        actual, ac.MeanField(mdp, policy, objective="average").fixed_point(theta), 1e-7
    )


def test_batch_with_a_diverged_run_gives_nan_for_that_run():
    g = ac.MeanField(*STAY_OR_GO, rule=td).actor([[0], [np.nan]])
    assert g[0] == pytest.approx(ac.actor_direction(*STAY_OR_GO, 0)) and np.isnan(g[1])
