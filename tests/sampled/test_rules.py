"""A user's rule in ``simulate``, the rules of ``acbook.rules``, and sweeps."""

import pickle

import numpy as np
import pytest
from plain_rules import assert_as_plain_numpy
from random_models import build_random_mdp
from sampling_cases import CASES
from scipy import sparse, stats

import acbook as ac
from acbook import rules
from acbook.models.method import Method
from acbook.sampled import step
from acbook.sampled.job import Job

MDP = build_random_mdp(3, gamma=0.7)
MODEL = MDP, ac.Softmax.tabular(MDP), np.linspace(-1, 1, 15)
ARGUMENTS = {"alpha": 0.05, "beta": 0.1, "steps": 30, "runs": 3}
each_backend = pytest.mark.parametrize("backend", ["numpy", "numba"])


def apply_td(p, x, alpha, beta):
    delta = x.reward + x.gamma * (p.w @ x.phi_next) - p.w @ x.phi
    p.theta += alpha * x.rho * delta * x.psi
    p.w += beta * x.rho * delta * x.phi


EQUIVALENT_CASES = {
    apply_td: "tabular terminal long-features unbroken iid restart-bug episodes cut-as-end ratios replay",
    rules.traces: "traces state-weights",
    rules.emphatic: "emphatic emphatic-unbroken",
    rules.sarsa: "many-actions",
    rules.compatible: "compatible",
    rules.compatible_td: "compatible-td",
    rules.natural: "natural",
    rules.differential: "average",
}


@pytest.mark.parametrize(
    ("rule", "name"), [(rule, name) for rule, names in EQUIVALENT_CASES.items() for name in names.split()]
)
def test_rule_reproduces_the_trajectory_of_its_keywords(rule, name):
    *model, choices = CASES[name].build()
    expected = ac.simulate(*model, **ARGUMENTS, **choices)
    constants = {key: choices.pop(key) for key in ("actor_trace", "critic_trace") if key in choices}
    choices |= {"correction": None} | ({"critic": ac.Compatible()} if name == "natural" else {})
    result = ac.simulate(*model, rule=rule, constants=constants, **ARGUMENTS, **choices)
    np.testing.assert_allclose(result.theta, expected.theta, atol=1e-12)
    np.testing.assert_allclose(result.w, expected.w, atol=1e-12)


def test_natural_actor_with_td_critic_accepts_independent_states():
    result = ac.simulate(*MODEL, critic=ac.Compatible("td", natural=True), sampling=[0.2] * 5, **ARGUMENTS)
    np.testing.assert_allclose(np.diff(result.theta, axis=1), 0.05 * result.w[:, :-1], atol=1e-15)


def test_state_weights_scale_a_rule_that_does_not_read_them():
    choices = ARGUMENTS | {"state_weights": [1, 2, 0.5, 0, 3], "sampling": ac.Episodes(4)}
    np.testing.assert_allclose(
        ac.simulate(*MODEL, rule=apply_td, **choices).theta, ac.simulate(*MODEL, **choices).theta
    )


@each_backend
@pytest.mark.parametrize("name", ["entropy_bonus", "tdc", "gtd2", "target_network", "clipped_ratio", "adam"])
@pytest.mark.parametrize("case", ["ratios", "long-features"])
def test_built_in_rule_matches_numpy(name, case, backend):
    *model, choices = CASES[case].build()
    rule, choices = getattr(rules, name), choices | {"correction": None}
    assert_as_plain_numpy(
        rule, *model, backend=backend, memory=rule.memory, constants=rule.constants, **choices
    )


def test_adam_first_step_has_magnitude_alpha():
    result = ac.simulate(*MODEL, rule=rules.adam, alpha=0.01, beta=0, steps=1, runs=20)
    increments = abs(np.diff(result.theta, axis=1))
    np.testing.assert_allclose(increments[increments > 0], [0.01] * 60, rtol=1e-4)


def test_clipped_ratio_on_a_bandit_follows_the_ppo_gradient():
    """On one state with a frozen critic, the update is the gradient of E_b min(rho A, clip(rho) A)."""
    mdp, b, rewards = (
        ac.MDP(np.ones((1, 4, 1)), [[1, -1, 2, -3]], 0),
        np.array([0.1, 0.4, 0.4, 0.1]),
        [1, -1, 2, -3],
    )
    policy, theta = ac.Softmax.tabular(mdp), np.zeros(4)

    def compute_objective(theta):
        rho = policy.probabilities(theta)[0] / b
        return b @ np.minimum(rho * rewards, rho.clip(0.8, 1.2) * rewards)

    gradient = [(compute_objective(e) - compute_objective(-e)) / 2e-6 for e in 1e-6 * np.eye(4)]
    arguments = {"rule": rules.clipped_ratio, "behaviour": [b], "w": [0], "steps": 5000, "runs": 64}
    steps = ac.sample_updates(mdp, policy, theta, **arguments).actor
    assert (abs(steps.mean(0) - gradient) < 5 * steps.std(0) / 8).all() and steps.std(0).max() < 0.05


@pytest.mark.parametrize(
    "rule", [None, apply_td, rules.tdc, rules.gtd2, rules.entropy_bonus, rules.clipped_ratio]
)
def test_tabular_step_cost_is_independent_of_state_count(rule):
    costs = []
    for S in (20, 2000):
        mdp = ac.MDP(sparse.vstack([sparse.eye_array(S)] * 3), np.zeros((S, 3)), 0.9)
        steps = dict.fromkeys(["alpha", "beta"], ac.Schedule(1))
        job = Job(
            Method(mdp, ac.Softmax.tabular(mdp), rule=rule), np.zeros(3 * S), None, 1, steps, box=(-1, 1)
        )
        job.compile(step.take_learning_step)
        costs.append(job.program.cost)
    assert costs[0] == costs[1] < 250


def test_gtd2_expected_update_is_the_mspbe_descent_direction():
    """With M = E[φ (φ - γ φ')ᵀ], b = E[R φ] and C = E[φ φᵀ], it is (Mᵀu, k (b - M w - C u))."""
    P, R, d = np.array([[0.3, 0.7], [0.6, 0.4]]), np.array([1.0, -2.0]), np.array([0.25, 0.75])
    phi, w, u = np.array([[1.0, 2.0], [0.5, -1.0]]), np.array([0.4, -0.3]), np.array([1.5, 0.2])
    mdp = ac.MDP(P[:, None], R[:, None], 0.9)
    field = ac.MeanField(mdp, ac.Softmax.tabular(mdp), phi, rule=rules.gtd2, sampling=d, constants={"k": 3})
    M = phi.T * d @ (phi - 0.9 * P @ phi)
    expected = [*M.T @ u, *3 * (phi.T * d @ (R - phi @ u) - M @ w)]
    np.testing.assert_allclose(field.critic([0, 0], w, {"u": u}), expected)


def record_episode_flags(p, x, alpha, beta):
    p.terminated, p.truncated, p.state, p.gamma = x.terminated, x.truncated, x.state, x.gamma


def simulate_chain_flags(**choices):
    """Return the history of each field on the deterministic chain 0 -> 1 -> 2 -> terminal."""
    mdp = ac.MDP(np.eye(4)[[1, 2, 3, 3], None], [[1], [1], [1], [0]], 0.75, start=[1, 0, 0, 0], terminal=[3])
    memory = dict.fromkeys(["terminated", "truncated", "state", "gamma"], 0)
    arguments = (
        ARGUMENTS | {"steps": 60, "runs": 200, "rule": record_episode_flags, "memory": memory} | choices
    )
    result = ac.simulate(mdp, ac.Softmax.tabular(mdp), np.zeros(4), **arguments)
    return (result.memory[name][:, 1:] for name in memory)


@each_backend
@pytest.mark.parametrize("replay", [None, 5])
@pytest.mark.parametrize(("length", "bootstrap"), [(None, True), (2, True), (2, False), (3, True)])
def test_chain_terminates_or_is_truncated_at_the_time_limit(length, bootstrap, replay, backend):
    sampling = ac.Episodes(length, discounted=False, bootstrap=bootstrap)
    terminated, truncated, state, gamma = simulate_chain_flags(
        sampling=sampling, replay=replay, backend=backend
    )
    assert state.max() == (1 if length == 2 else 2)
    np.testing.assert_array_equal(terminated, state == 2)
    np.testing.assert_array_equal(truncated, (state == 1) & (length == 2))
    np.testing.assert_array_equal(gamma == 0, terminated + truncated * (not bootstrap))


def test_chain_is_truncated_by_restarts_and_by_independent_sampling():
    terminated, truncated, state, _ = simulate_chain_flags()
    np.testing.assert_array_equal(state[:, 1:] == 0, (terminated + truncated)[:, :-1])
    assert stats.binomtest(int(truncated.sum()), (state < 2).sum(), 0.25).pvalue > 1e-6
    terminated, truncated, state, _ = simulate_chain_flags(sampling=[0.2, 0.3, 0.5, 0])
    np.testing.assert_array_equal([terminated, truncated], [state == 2, state < 2])


def test_chain_terminates_under_average_reward_with_gamma_1():
    terminated, truncated, state, gamma = simulate_chain_flags(objective="average")
    np.testing.assert_array_equal(terminated, state == 2)
    assert terminated.any() and not truncated.any() and (gamma == 1).all()


@each_backend
def test_initial_memory_may_differ_by_run(backend):
    def rule(p, x, alpha, beta):
        p.per_run += p.rate[0] * p.shared

    memory = {"per_run": np.arange(9).reshape(3, 3), "shared": [1, 2, 3], "rate": [[0], [1], [10]]}
    result = ac.simulate(*MODEL, rule=rule, memory=memory, backend=backend, **ARGUMENTS)
    expected = memory["per_run"] + 30 * np.outer(memory["rate"], memory["shared"])
    np.testing.assert_array_equal(result.memory["per_run"][:, -1], expected)


def test_constant_named_like_a_step_size_does_not_hide_its_sweep():
    result = ac.simulate(*MODEL, rule=apply_td, constants={"beta": 0.9}, **ARGUMENTS | {"beta": [0.1, 0.2]})
    np.testing.assert_allclose(result.w[1], ac.simulate(*MODEL, **ARGUMENTS | {"beta": 0.2}).w)


def test_sample_updates_rejects_division_by_a_step_size():
    def rule(p, x, alpha, beta):
        p.theta += alpha / beta * (beta * rules.td_error(p, x)) * x.psi

    with pytest.raises(ac.RuleError, match="divide to a quantity that vanishes"):
        ac.sample_updates(*MODEL, rule=rule, w=np.ones(5), steps=5, runs=2)


def test_transition_protocol_lists_the_traced_fields():
    with pytest.raises(
        ac.RuleError, match=f"Its fields are {', '.join(sorted(ac.Transition.__annotations__))}"
    ):
        ac.simulate(*MODEL, rule=lambda p, x, alpha, beta: x.done, **ARGUMENTS)


def test_memory_is_returned_and_resumed():
    def count_visits(p, x, alpha, beta):
        p.visits += x.phi
        p.steps += p.k

    choices = {"rule": count_visits, "memory": {"visits": "w", "steps": 0}, "constants": {"k": 1}}
    result = ac.simulate(*MODEL, **ARGUMENTS, **choices)
    assert result.memory["visits"].shape == (3, 31, 5) and (result.memory["visits"].sum(-1) == result.t).all()
    assert (result.memory["steps"] == result.t).all()
    resumed = result.resume(10, constants={"k": 2}, memory={"visits": np.ones(5)}).resume(5).memory
    assert (resumed["steps"][:, -1] == 60).all() and (resumed["visits"][:, -1].sum(-1) == 20).all()
    swapped = ac.simulate(*MODEL, **ARGUMENTS).resume(10, rule=rules.tdc)
    assert not swapped.memory["u"][:, 0].any() and swapped.memory["u"][:, -1].any()
    assert np.array_equal(pickle.loads(pickle.dumps(swapped)).resume(9).w, swapped.resume(9).w)


@each_backend
def test_each_sweep_point_equals_a_single_simulation(backend):
    a, b, k = np.array([0, 0.02, 0.1]), np.array([0.5, 0.7]), np.array([0.5, 2])
    theta = np.random.default_rng(0).normal(size=(3, 15))

    def simulate_tdc(a, b, k):
        arguments = {
            "alpha": a * ac.Schedule(1, 0.3),
            "beta": ac.Schedule(0.3, b, 10 * b),
            "steps": 30,
            "runs": 3,
        }
        return ac.simulate(
            *MODEL[:2], theta, rule=rules.tdc, constants={"k": k}, backend=backend, **arguments
        )

    result = simulate_tdc(a[:, None, None], b[:, None], k).resume(9)
    assert result.theta.shape == (3, 2, 2, 3, 10, 15) and result.diverged.shape == (3, 2, 2, 3)
    assert "3 runs at each of 3 x 2 x 2 settings" in repr(result)
    for i, j, m in np.ndindex(3, 2, 2):
        single = simulate_tdc(a[i], b[j], k[m]).resume(9)
        np.testing.assert_allclose(result.theta[i, j, m], single.theta, atol=1e-14)
        np.testing.assert_allclose(result.memory["u"][i, j, m], single.memory["u"], atol=1e-14)


def test_sweep_started_by_resume_spans_batches():
    first, exponents = ac.simulate(*MODEL, **ARGUMENTS | {"runs": 300}), [0.1, 0.2, 0.3, 0.4, 0.5]
    result = first.resume(20, beta=ac.Schedule(0.1, exponents), backend="numba")
    for k, exponent in enumerate(exponents):
        np.testing.assert_allclose(
            result.w[k], first.resume(20, beta=ac.Schedule(0.1, exponent)).w, atol=1e-12
        )


def test_sample_updates_fixes_slow_memory_and_sweeps_constants():
    arguments = {"rule": rules.target_network, "w": np.arange(5), "memory": {"w_target": np.ones(5)}}
    means = ac.sample_updates(*MODEL, constants={"k": [1, 3]}, steps=50, runs=2, **arguments).critic
    np.testing.assert_allclose(means[:, 0, 5:], np.outer([1, 3], np.arange(5) - 1))


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"memory": {"u": 0}}, "require a rule"),
        ({"rule": "td"}, "must be a function"),
        ({"rule": apply_td, "critic_trace": 0.5}, "applies its own"),
        ({"rule": apply_td, "memory": {"a b": 0}}, "able to write"),
        ({"rule": apply_td, "memory": {"u": np.eye(4)}}, "a number or a vector"),
        ({"rule": apply_td, "memory": {"k": 0}, "constants": {"k": 1}}, "in both"),
        ({"rule": apply_td, "constants": {"k": np.nan}}, "finite"),
        ({"rule": apply_td, "behaviour": [[1, 0, 0]] * 5}, "positive probability for every available action"),
        ({"rule": rules.tdc, "constants": {"kk": 1}}, "kk is not among the constants of rules.tdc: k"),
        ({"rule": rules.sarsa}, r"needs critic=Sarsa\(\)"),
        ({"rule": rules.differential}, "objective='average'"),
        ({"rule": rules.adam, "objective": "average"}, "learn_gain"),
        ({"rule": rules.traces, "replay": 5}, "time order"),
        ({"alpha": [1, 2], "beta": [1, 2, 3]}, r"one grid: alpha \(2,\), beta \(3,\)"),
        ({"alpha": []}, "empty"),
        ({"alpha": np.ones((10**4, 1)), "beta": np.ones(10**4)}, "GiB"),
    ],
)
def test_invalid_argument_error_names_its_cause(choices, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ac.simulate(*MODEL, **ARGUMENTS | choices)


def test_sample_updates_rejects_missing_w_and_fixed_step_sizes():
    with pytest.raises(ValueError, match="needs w"):
        ac.sample_updates(*ac.examples.stay_or_go(), 0, steps=5, runs=2)
    with pytest.raises(ac.RuleError, match="cannot be held fixed"):
        ac.sample_updates(
            *MODEL, rule=lambda p, x, a, b: apply_td(p, x, a, 0.1), w=np.ones(5), steps=5, runs=2
        )


def test_sweep_resumes_with_per_setting_weights():
    result = ac.simulate(*ac.examples.stay_or_go(), 0, alpha=0.1, beta=[0.1, 0.2, 0.3], steps=9, runs=2)
    assert np.array_equal(result.resume(5, w=result.w[..., -1, :] / 2).w[..., 0, :], result.w[..., -1, :] / 2)
    assert np.array_equal(result.resume(5, w=result.w[..., -1, :]).w, result.resume(5).w)
