"""Six digits or a justified refusal, on queues, wells, corridors, odd features and odd scales."""

import gymnasium
import numpy as np
import pytest
from hard_models import (
    add_unreachable_state,
    build_adverse_drift,
    build_birth_death_mdp,
    build_double_well,
    build_queue,
    build_start_at_zero,
    permute_states,
    transform_rewards,
)
from oracle import assert_six_digits, build_precise_model, invert_matrix, mp, to_mpmath
from pytest import approx
from theory_oracle import CHAINS, build_features, build_polynomial_policy, solve_actor_critic

import acbook as ac
from acbook.models.validation import NoAnswer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:The reward .* is never paid")

METHODS = {"restart": {}, "unbroken": {"sampling": "unbroken"}, "average": {"objective": "average"}}
#: Here the values are over 1e11 times the rewards, and a linear critic may be refused.
LARGE_VALUE_MODELS = {"wells", "adverse drift"}


def assert_close(actual, expected, min_scale=0):
    assert_six_digits(actual, expected, abs(np.asarray(expected)).max() + min_scale)


def build_tabular_problem(mdp, theta=0.0):
    return mdp, ac.Softmax.tabular(mdp), np.broadcast_to(theta, mdp.R.shape).ravel()


def generate_cases():
    for name, make in CHAINS.items():
        yield name, "restart"
        if name != "absorbing penalty":  # whose other states are transient
            yield name, "average" if not make().is_terminal.any() else "unbroken"


@pytest.mark.parametrize("critic", ["table", "groups", "powers", "bumps"])
@pytest.mark.parametrize(("name", "method"), list(generate_cases()))
def test_hard_chains_match_the_high_precision_oracle(name, method, critic):
    mdp, choices, average = CHAINS[name](), METHODS[method], method == "average"
    (policy, theta), phi, nonterminal = (
        build_polynomial_policy(mdp),
        build_features(critic, mdp.n_states),
        ~mdp.is_terminal,
    )
    expected = solve_actor_critic(
        mdp, policy, theta, phi, "restart" if method == "restart" else "unbroken", average
    )
    problem, rounding = (mdp, policy, theta), 1e-9 * (abs(expected.true).max() + abs(mdp.R).max())

    def to_values(w):
        v = w[: len(w) - average] if phi is None else phi @ w[: len(w) - average]
        return (v - average * expected.distribution @ v) * nonterminal

    assert_six_digits(ac.state_law(*problem, **choices), expected.distribution)
    assert_close(to_values(ac.best_fit(*problem, phi, **choices)), expected.best, rounding)
    if phi is None:
        fitted = policy.score(theta) @ ac.compatible_critic(*problem, **choices)
        assert_close(fitted[nonterminal], expected.compatible[nonterminal])
    try:
        assert_close(to_values(ac.td_fixed_point(*problem, phi, **choices)), expected.values, rounding)
        assert_close(ac.value_error(*problem, phi, **choices), expected.error, 1e3 * rounding)
        assert_six_digits(ac.actor_direction(*problem, phi, **choices), expected.step)
        if not average:
            assert_close(ac.estimator(*problem, "td", phi, **choices).variance, expected.variance)
    except NoAnswer as reason:
        assert name in LARGE_VALUE_MODELS and phi is not None and "horizon" in str(reason)


def compute_answers(mdp, policy, theta, phi, b, method):
    """Each public function's answer: those with a row for each state, and the others."""
    problem, choices, linear = (mdp, policy, theta), METHODS[method], (mdp, policy, theta, phi)
    nonterminal, off_policy = ~mdp.is_terminal, {"behaviour": b, "correction": "ratios", **choices}
    distribution = ac.state_law(*problem, **choices)

    def to_values(w):
        v = phi @ w[: phi.shape[1]] * nonterminal
        return (v - (method == "average") * distribution @ v) * (distribution > 0)

    by_state = {
        "state_law": distribution,
        "update_weights": ac.update_weights(*problem, **off_policy),
        "td_fixed_point": to_values(ac.td_fixed_point(*linear, critic_trace=0.5, **choices)),
        "best_fit": to_values(ac.best_fit(*linear, **choices)),
        "bellman_residual": ac.bellman_residual(*linear, **choices),
    }
    others = {
        "actor_direction": ac.actor_direction(*linear, **choices),
        "off policy": ac.actor_direction(*problem, actor_trace=0.5, **off_policy),
        "value_error": ac.value_error(*linear, **choices),
        "fisher_matrix": ac.fisher_matrix(*problem, **choices),
        "compatible_critic": ac.compatible_critic(*problem, **choices),
        "mixing_time": ac.mixing_time(*problem),
    }
    if method == "restart":
        by_state |= {
            "occupancy_ratios": ac.occupancy_ratios(*problem, b),
            "visit_score": ac.visit_score(*problem),
            "optimal_baseline": ac.optimal_baseline(*problem),
            "sarsa": to_values(ac.sarsa_fixed_point(*problem, np.repeat(phi[:, None], mdp.n_actions, 1))),
        }
        others |= {
            "natural_gradient": ac.natural_gradient(*problem),
            "bias_from_error": ac.bias_from_error(*linear),
            "bias_from_residual": ac.bias_from_residual(*linear),
            "follow_on_moments": np.nan_to_num(ac.follow_on_moments(*problem, b), posinf=-1),
            "return": np.sqrt(ac.estimator(*problem, "return").variance),
            "baseline": np.sqrt(ac.estimator(*problem, "baseline", phi).variance),
            "gae": np.sqrt(ac.estimator(*problem, "gae", phi, actor_trace=0.5).variance),
            "episode": np.sqrt(np.trace(ac.estimator(*problem, "td", phi).episode_covariance)),
        }
    return by_state, others


UNITLESS = {"state_law", "update_weights", "occupancy_ratios", "visit_score", "fisher_matrix", "mixing_time"}
UNITLESS |= {"follow_on_moments"}
SHIFT_DEPENDENT = {"td_fixed_point", "best_fit", "optimal_baseline", "sarsa", "return"}


CHANGES = ["numbering", "unreachable", "units", "tiny", "huge", "shift"]


def transform_problem(mdp, policy, phi, change):
    """A new model, each state's old index, its critic's and actor's features, and its rewards' scale."""
    S = mdp.n_states
    order, scale = np.arange(S), {"tiny": 1e-60, "huge": 1e60}.get(change, 1)
    if change == "numbering":
        mdp = permute_states(mdp, order := np.random.default_rng(0).permutation(S))
    elif change == "unreachable":
        mdp, order = add_unreachable_state(mdp), np.append(order, 1)
    elif change == "units":
        phi = phi * [1e-12, 1e9, 1e-3, 1e-5]
    else:
        mdp = transform_rewards(mdp, scale, 1e3 * (change == "shift"))
    phi, logits = phi[order].astype(float), policy.features[order]
    phi[S:] *= 1e15
    logits[S:] *= 1e15
    return mdp, order, phi, logits, scale


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("method", ["restart", "average"])
@pytest.mark.parametrize("name", ["steep queue", "short wells", "sparse reward", "rare rewards", "random"])
def test_answers_are_invariant_to_numbering_and_units(name, method, change):
    mdp = CHAINS[name]()
    if change == "shift" and mdp.is_terminal.any() and method == "restart":
        mdp = build_birth_death_mdp(
            [0.1, 0.9], mdp.R + (np.arange(40) == 39)[:, None], 0.3, start=build_start_at_zero(40)
        )
    S, (policy, theta) = mdp.n_states, build_polynomial_policy(mdp)
    phi, b = build_features("powers", S)[:, -4:], (policy.probabilities(theta) + 1 / mdp.n_actions) / 2
    before = compute_answers(mdp, policy, theta, phi, b, method)
    mdp, order, phi, logits, scale = transform_problem(mdp, policy, phi, change)
    after = compute_answers(mdp, ac.Softmax(logits), theta, phi, b[order], method)

    for by_state, old, new in zip([True, False], before, after, strict=True):
        for key in old.keys() - (SHIFT_DEPENDENT if change == "shift" else set()):
            actual = new[key][:S][order[:S].argsort()] if by_state else new[key]
            expected = np.asarray(old[key]) * (1 if key in UNITLESS else scale)
            assert_six_digits(actual, expected, abs(expected).max() + 1e-6 * (change == "shift"), key)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("rule", [None, ac.rules.td])
@pytest.mark.parametrize("name", ["steep queue", "short wells", "random"])
def test_the_reduced_field_and_its_jacobian_are_invariant(name, rule, change):
    def compute_reduced_field(mdp, logits, phi):
        field = ac.MeanField(mdp, ac.Softmax(logits), phi, rule=rule)
        assert not field.is_equilibrium(theta)
        return field.actor(theta), field.slow_jacobian(theta)

    mdp = CHAINS[name]()
    (policy, theta), phi = build_polynomial_policy(mdp), build_features("powers", mdp.n_states)[:, -4:]
    other, _, new_phi, logits, scale = transform_problem(mdp, policy, phi, change)
    for actual, expected in zip(
        compute_reduced_field(other, logits, new_phi),
        compute_reduced_field(mdp, policy.features, phi),
        strict=True,
    ):
        assert_close(actual, scale * expected)


@pytest.mark.parametrize("critic", [None, ac.group_features(np.arange(30) // 3)])
def test_td_on_a_corridor_with_a_long_horizon(critic):
    problem = build_tabular_problem(build_adverse_drift(30), [10, 0] if critic is None else [0, 0])
    w = ac.td_fixed_point(*problem, critic)
    assert_six_digits(
        w if critic is None else critic @ w * (np.arange(30) < 29),
        solve_actor_critic(*problem, critic).values,
    )


def test_average_reward_is_accurate_with_a_large_constant_feature():
    problem, phi = build_tabular_problem(build_queue(12, (0.4, 0.7))), build_features("groups", 12)
    for function in ac.actor_direction, ac.value_error:
        assert_close(
            function(*problem, 1e9 * phi, objective="average"), function(*problem, phi, objective="average")
        )


def test_powers_give_the_same_values_in_any_units():
    problem, x = build_tabular_problem(build_queue(30, (0.4, 0.7), 0.9)), np.arange(30)
    expected = solve_actor_critic(*problem, np.vander(x, 11)).values
    for phi in np.vander(x, 11), np.vander(x / 29, 11):
        assert_close(phi @ ac.td_fixed_point(*problem, phi), expected)
    with pytest.raises(NoAnswer, match="nearly dependent"):
        ac.td_fixed_point(*problem, np.vander(x / 29, 25))


@pytest.mark.parametrize("unit", [1e-15, 1, 1e15])
def test_repeated_features_share_a_weight_by_their_units(unit):
    problem, x = build_tabular_problem(build_queue(12, (0.4, 0.7), 0.9)), np.linspace(0, 1, 12)
    level, slope = ac.td_fixed_point(*problem, np.column_stack([x**0, x]))
    w = ac.td_fixed_point(*problem, np.column_stack([1e-10 * x**0, x, unit * x]))
    assert_six_digits(w, [1e10 * level, slope / (1 + unit**2), slope * unit / (1 + unit**2)])


@pytest.mark.parametrize("mixed", [False, True])
def test_the_natural_gradient_reaches_rare_states(mixed):
    R = np.zeros((52, 4))
    R[-1, 0] = 1
    mdp = build_birth_death_mdp([1, 0, 0, 0], R, 50 / 51, start=build_start_at_zero(52))
    table = ac.natural_gradient(*build_tabular_problem(mdp))
    assert table[-4] == approx(50.518, abs=5e-4)
    mixing = np.triu(np.ones((208, 208))) if mixed else np.eye(208)
    policy = ac.Softmax(mixing.reshape(52, 4, 208))
    actual = (mixing @ ac.natural_gradient(mdp, policy, np.zeros(208))).reshape(52, 4)
    assert_close((actual - actual.mean(axis=1, keepdims=True)).ravel(), table)


def test_a_weight_fitted_to_states_that_underflow_is_refused_but_the_actor_is_not():
    problem, phi = (
        build_tabular_problem(build_queue(900, (0.7, 0.8), 0.9)),
        ac.group_features(np.arange(900) // 100),
    )
    with pytest.raises(NoAnswer, match="underflow"):
        ac.td_fixed_point(*problem, phi, sampling="unbroken")
    with pytest.raises(NoAnswer, match="underflow"):
        ac.occupancy_ratios(*problem, np.tile([0.5, 0.5], (900, 1)), "unbroken")
    for choices in (
        METHODS["unbroken"],
        METHODS["average"],
    ):  # every group but the last has a negligible weight
        errors = [ac.value_error(*problem, x, **choices) for x in (phi, np.ones((900, 1)))]
        assert_close(*errors)
        assert abs(ac.actor_direction(*problem, phi, **choices)).max() < 1e-15


@pytest.mark.parametrize("critic", ["table", "powers"])
def test_the_smallest_td_eigenvalue_of_a_queue_has_six_digits(critic):
    problem, phi = build_tabular_problem(build_queue(12, (0.001, 0.003), 0.9)), build_features(critic, 12)
    *_, chain, _ = build_precise_model(problem[0], np.full((12, 2), 0.5))
    exact = to_mpmath(np.eye(12) if phi is None else phi)
    M = (
        exact.T
        * invert_matrix(np.eye(12) - chain * 0.9)[0]
        @ (exact - chain @ exact * 0.9)
        * (1 - mp.mpf(0.9))
    )
    expected = np.sort(np.array(mp.eig(mp.matrix(M.tolist()), right=False), dtype=complex))
    assert ac.td_eigenvalues(*problem, phi) == approx(expected, rel=1e-6, abs=0)


def test_the_mixing_time_of_a_nearly_reducible_chain():
    assert ac.mixing_time(*ac.examples.two_state_chain(1e-20, 1e-20), [0, 0]) == approx(np.log(2) / 2e-20)
    with pytest.raises(NoAnswer, match="takes over"):
        ac.mixing_time(*ac.examples.two_state_chain(1e-80, 1e-80), [0, 0])


def test_the_follow_on_radius_on_a_long_corridor():
    """Between two exits, a walk that steps up with u and down with d has the radius 2 sqrt(u d) cos(...)."""
    S = 302
    mdp = build_birth_death_mdp([0, 1], np.zeros((S, 2)), 0.9, terminal=[0, S - 1])
    moments = ac.follow_on_moments(*build_tabular_problem(mdp, np.log([0.01, 0.99])), np.full((S, 2), 0.5))
    assert moments.radius == approx(0.9 * 2 * (0.01 * 0.99 / 0.5) * np.cos(np.pi / (S - 1)), rel=1e-7)


def test_follow_on_trace_near_the_infinite_variance_threshold():
    moments = ac.follow_on_moments(
        *ac.examples.w_to_2w(0.5**0.5), 40, np.full((2, 2), 0.5), sampling="unbroken"
    )
    assert moments == approx((1 / (1 - 0.5**0.5), np.inf, 1))


def test_correlations_that_float64_cannot_sum_are_refused():
    with pytest.raises(NoAnswer, match="mixes so slowly"):
        ac.td_bias_coefficient(
            *build_tabular_problem(build_double_well(80, gamma=0.9)),
            build_features("groups", 80),
            sampling="unbroken",
        )


@pytest.mark.parametrize(
    ("name", "options", "gamma", "variance"),
    [
        ("FrozenLake-v1", {"desc": ["HSG"]}, 1, 0.090278),
        ("CliffWalking-v1", {"is_slippery": True}, 0.9, 1364),
    ],
)
def test_random_rewards_count_in_the_variances(name, options, gamma, variance):
    problem = build_tabular_problem(ac.MDP.from_gymnasium(gymnasium.make(name, **options), gamma))
    actual = ac.estimator(*problem, "td").variance
    assert actual == approx(variance, rel=4e-4) and ac.diagnose(*problem).td_variance == approx(actual)
    covariance = ac.MeanField(*problem[:2]).long_run_covariance(problem[2], lags=False)
    assert covariance.diagonal()[: len(problem[2])].sum() == approx(actual)


@pytest.mark.parametrize("trace", [0, 0.5])
def test_the_gain_is_appended_named_or_zero(trace):
    problem, choices = (
        (*ac.examples.invest(), 0.3, [[1], [2]]),
        {"objective": "average", "critic_trace": trace},
    )
    appended = ac.bellman_residual(*problem, [5, 2], **choices)
    assert ac.bellman_residual(*problem, [5], gain=2, **choices) == approx(appended)
    assert ac.bellman_residual(*problem, [[5], [6]], **choices)[0] == approx(appended + 2)


def test_td_one_at_a_long_horizon_is_accurate_or_refused():
    assert_close(
        ac.actor_direction(*build_tabular_problem(build_adverse_drift(20)), actor_trace=1),
        solve_actor_critic(*build_tabular_problem(build_adverse_drift(20))).step,
    )
    with pytest.raises(NoAnswer, match="horizon is enormous"):
        ac.compatible_critic(*build_tabular_problem(build_adverse_drift(60)), "td", critic_trace=1)


def test_td_one_matrix_is_accurate_at_a_long_horizon():
    problem, phi = build_tabular_problem(build_adverse_drift(30)), build_features("powers", 30)
    M, _ = ac.td_system(*problem, phi, critic_trace=1)
    assert_six_digits(M, phi.T * ac.state_law(*problem) @ phi)
