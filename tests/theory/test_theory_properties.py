"""The general formulas on random models, against brute force, finite differences and simulation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from random_models import build_random_mdp, build_random_policy
from scipy import linalg

import acbook as ac
from acbook._numerics.stability import find_stability_threshold
from acbook.exact import chain

quick = settings(max_examples=12, derandomize=True, deadline=None)
seeds = st.integers(0, 10**6)
kinds = st.sampled_from([(0.9, 0), (0.9, 2), (1.0, 1), (0.0, 0)])  # gamma, number of terminal states


def approx_array(value, tolerance=1e-9):
    return approx(np.asarray(value, dtype=float), rel=tolerance, abs=tolerance)


def build_problem(seed, kind=(0.9, 1), **sizes):
    """``(mdp, policy, theta)`` and two features for each state."""
    mdp = build_random_mdp(seed, gamma=kind[0], terminal=kind[1], **{"unavailable": 2, **sizes})
    phi = np.random.default_rng([seed, 2]).normal(size=(mdp.n_states, 2)) * ~mdp.is_terminal[:, None]
    return (mdp, *build_random_policy(seed, mdp)), phi


def compute_finite_differences(f, x, step=1e-5):
    return np.stack([(f(x + e) - f(x - e)) / (2 * step) for e in step * np.eye(len(x))], axis=-1)


def build_choices(name, mdp):
    rng = np.random.default_rng(5)
    b, distribution = (
        (0.5 + rng.random(mdp.R.shape)) * mdp.available,
        rng.random(mdp.n_states) * ~mdp.is_terminal,
    )
    b /= b.sum(axis=1, keepdims=True)
    traces = {"actor_trace": 0.3, "critic_trace": 0.5}
    return {
        "restart": {},
        "unbroken": {"sampling": "unbroken"},
        "iid": {"sampling": ac.IID(distribution / distribution.sum())},
        "traces": traces,
        "uncorrected": {"behaviour": b, "correction": "none", "sampling": "unbroken", **traces},
        "ratios": {"behaviour": b, "correction": "ratios", "state_weights": distribution},
        "emphatic": {"behaviour": b, "correction": "emphatic", "state_weights": distribution, **traces},
        "average": {"objective": "average"},
        "average traces": {"objective": "average", **traces},
    }[name]


MEMORYLESS = ["restart", "unbroken", "iid", "ratios", "average"]
METHODS = [*MEMORYLESS, "traces", "uncorrected", "emphatic", "average traces"]


def assert_within_standard_errors(samples, expected):
    error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    assert np.all(abs(samples.mean(axis=0) - expected) <= 5 * error + 1e-12)
    assert error.max() < 0.05 * abs(expected).max()


@quick
@given(seeds, kinds)
def test_exact_critic_gives_the_gradient(seed, kind):
    arguments, _ = build_problem(seed, kind)
    evaluation = ac.evaluate(*arguments)
    assert ac.state_law(*arguments) == approx_array(evaluation.occupancy)
    assert ac.actor_direction(*arguments, actor_trace=0.6) == approx_array(
        evaluation.gradient / evaluation.horizon
    )
    assert ac.actor_direction(*arguments, q=evaluation.q) == approx_array(
        evaluation.gradient / evaluation.horizon
    )
    assert ac.actor_direction(*arguments, objective="average") == approx_array(
        ac.evaluate_average(*arguments).gradient
    )


@quick
@given(seeds, kinds)
def test_both_bias_formulas_match_the_difference_of_updates(seed, kind):
    arguments, phi = build_problem(seed, kind)
    mdp, policy, theta = arguments
    bias = ac.actor_direction(*arguments, phi, [1, -2]) - ac.actor_direction(*arguments)
    assert ac.bias_from_error(*arguments, phi, [1, -2]) == approx_array(bias)
    assert ac.bias_from_residual(*arguments, phi, [1, -2]) == approx_array(bias)
    score = ac.visit_score(*arguments)
    derivative = compute_finite_differences(lambda x: ac.evaluate(mdp, policy, x).visits, theta)
    assert score * ac.evaluate(*arguments).visits[:, None] == approx_array(derivative, 1e-7)
    assert ac.actor_direction(*arguments, score) == approx_array(ac.actor_direction(*arguments))


@quick
@given(seeds, kinds)
def test_td_one_is_the_projection_and_td_zero_is_bounded_by_it(seed, kind):
    arguments, phi = build_problem(seed, kind)
    evaluation, best = ac.evaluate(*arguments), ac.best_fit(*arguments, phi)
    assert phi.T @ (evaluation.occupancy * (phi @ best - evaluation.v)) == approx_array([0, 0])
    assert ac.td_fixed_point(*arguments, phi, critic_trace=1) == approx_array(best)
    assert phi.T @ (evaluation.occupancy * ac.bellman_residual(*arguments, phi)) == approx_array([0, 0])
    least, error = ac.value_error(*arguments, phi, best), ac.value_error(*arguments, phi)
    assert least <= error + 1e-12
    assert error * np.sqrt(1 - kind[0]) <= least + 1e-12
    assert ac.td_eigenvalues(*arguments, phi)[0].real > 0


def test_average_reward_fit_ignores_constants():
    arguments, phi = build_problem(0)
    evaluation = ac.evaluate_average(*arguments)
    features = np.column_stack([evaluation.h + 3, np.ones(5), phi[:, 0]])
    assert ac.best_fit(*arguments, features, objective="average") == approx_array([1, 0, 0, evaluation.gain])
    assert ac.value_error(*arguments, features, objective="average") == approx_array(0)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("tabular", [False, True])
def test_fixed_point_is_the_limit_of_the_critic_ode(name, tabular):
    arguments, phi = build_problem(1)
    method, critic = (
        build_choices(name, arguments[0]),
        None if tabular else np.hstack([phi, phi[:, :1], phi**0]),
    )
    M, b = ac.td_system(*arguments, critic, **method)
    start = np.arange(len(b))
    generator = np.block([[-M, b[:, None]], [np.zeros(len(b) + 1)]])
    reached = linalg.expm(1e5 * generator) @ [*start, 1]
    assert ac.td_fixed_point(*arguments, critic, start, **method) == approx_array(reached[:-1], 1e-7)


def test_tabular_critic_keeps_initial_values_that_it_never_updates():
    mdp, policy = ac.examples.stay_or_go()
    # At home v = 1/2 + 0.9 (v + 7) / 2.
    assert ac.td_fixed_point(mdp, policy, 0, w=[0, 7], sampling=[1, 0]) == approx_array([3.65 / 0.55, 7])


@pytest.mark.parametrize("name", METHODS)
def test_mean_fields_match_simulation(name):
    (mdp, policy, theta), phi = build_problem(2)
    method, w, steps = build_choices(name, mdp), np.array([1.0, -2.0]), 400
    if name == "emphatic":  # standard errors mean nothing unless the follow-on trace has a finite variance
        method["behaviour"] = 0.2 * method["behaviour"] + 0.8 * policy.probabilities(theta, mdp)
        assert ac.follow_on_moments(mdp, policy, theta, method["behaviour"]).radius < 1
    out = ac.sample_updates(
        mdp, policy, theta, critic=phi, w=w, steps=steps, runs=1000, burn_in=40, backend="numpy", **method
    )
    field, w = ac.MeanField(mdp, policy, phi, **method), np.append(w, [0] * ("objective" in method))
    assert_within_standard_errors(out.actor, field.actor(theta, w))
    assert_within_standard_errors(out.critic, field.critic(theta, w)[:2])


@pytest.mark.parametrize("name", MEMORYLESS)
def test_noise_against_the_chain_of_whole_transitions(name):
    """Enumerate (s, a, s', next sampled state), sum the lags, and iterate the recursion of TD's mean."""
    (mdp, policy, theta), phi = build_problem(3, n_states=4)
    method, pi, psi = build_choices(name, mdp), policy.probabilities(theta, mdp), policy.score(theta, mdp)
    b, interest = method.get("behaviour", pi), method.get("state_weights", np.ones(4))
    average, outcomes, events = name == "average", mdp.outcomes, []
    for pair, next_state, probability, reward in zip(outcomes.pair, *outcomes[1:], strict=True):
        s, a = divmod(pair, 3)
        continuation = {"iid": 0, "unbroken": 1, "average": 1}.get(name, mdp.gamma) * (
            not mdp.is_terminal[next_state]
        )
        restart = method["sampling"].law if name == "iid" else mdp.start
        for next_sample, fraction in enumerate(
            continuation * np.eye(4)[next_state] + (1 - continuation) * restart
        ):
            x = np.append(phi[s], [1] * average)
            td_row = x - (np.append(phi[next_sample], 0) if average else mdp.gamma * phi[next_state])
            weight = interest[s] * pi[s, a] / b[s, a]
            events.append(
                (
                    s,
                    next_sample,
                    b[s, a] * probability * fraction,
                    reward,
                    td_row,
                    weight * x,
                    weight * psi[s, a],
                )
            )
    s, next_sample, probability, reward, td_row, x, score = map(np.array, zip(*events, strict=True))
    Q = (next_sample[:, None] == s) * probability
    distribution = np.linalg.matrix_power(Q, 200)[0]

    field, w = ac.MeanField(mdp, policy, phi, **method), np.arange(x.shape[1]) - 0.5
    updates = (reward - td_row @ w)[:, None] * np.hstack([score, x])
    updates -= distribution @ updates
    lagged = updates.T * distribution @ sum(np.linalg.matrix_power(Q, j) @ updates for j in range(1, 60))
    assert field.long_run_covariance(theta, w) == approx_array(
        updates.T * distribution @ updates + lagged + lagged.T
    )

    def compute_mean(beta):
        return ac.td_stationary_mean(mdp, policy, theta, phi, beta=beta, **method)

    joint = np.zeros_like(x)  # E[w 1{event}]
    for _ in range(4000):
        joint = Q.T @ (joint + 0.2 * x * (distribution * reward - np.vecdot(td_row, joint))[:, None])
    assert compute_mean(0.2) == approx_array(joint.sum(axis=0))
    B = (compute_mean(1e-5) - field.fixed_point(theta)) / 1e-5
    assert ac.td_bias_coefficient(mdp, policy, theta, phi, **method) == approx_array(B, 1e-4)


@pytest.mark.parametrize("sampling", ["restart", "unbroken"])
def test_follow_on_moments_against_their_recursion(sampling):
    (mdp, policy, theta), _ = build_problem(4, (0.6, 1))
    method = build_choices("ratios", mdp)
    b, i, pi = method["behaviour"], method["state_weights"], policy.probabilities(theta, mdp)
    distribution, ratio = (
        ac.state_law(mdp, policy, theta, behaviour=b, sampling=sampling),
        pi / np.where(b, b, 1),
    )
    survival, discount = (0.6, 1) if sampling == "restart" else (1, 0.6)
    first = second = np.zeros(5)
    for _ in range(200):
        once = survival * np.einsum("s,sa,sat->t", first, b * discount * ratio, mdp.P) * ~mdp.is_terminal
        twice = survival * np.einsum("s,sa,sat->t", second, b * (discount * ratio) ** 2, mdp.P)
        first, second = distribution * i + once, distribution * i**2 + 2 * i * once + twice * ~mdp.is_terminal
    moments = ac.follow_on_moments(mdp, policy, theta, b, state_weights=i, sampling=sampling)
    assert moments[:2] == approx_array([first.sum(), second.sum()])


@quick
@given(seeds, st.sampled_from([0.25, 1e-3, 1e-7]))
def test_mixing_time_against_powers(seed, distance):
    (mdp, policy, theta), _ = build_problem(seed)
    P = np.einsum("sa,sat->st", policy.probabilities(theta, mdp), mdp.P)[:4]
    P = P[:, :4] + P[:, 4:] * mdp.start[:4]
    distances = [
        abs(np.linalg.matrix_power(P, t) - np.linalg.matrix_power(P, 200)).sum(1).max() for t in range(80)
    ]
    assert ac.mixing_time(mdp, policy, theta, distance) == np.argmax(np.array(distances) <= 2 * distance)


@quick
@given(seeds, kinds)
def test_compatible_critic_and_sarsa(seed, kind):
    arguments, phi = build_problem(seed, kind)
    mdp, policy, theta = arguments
    evaluation, F, psi = ac.evaluate(*arguments), ac.fisher_matrix(*arguments), policy.score(theta, mdp)
    assert F @ ac.compatible_critic(*arguments) == approx_array(evaluation.gradient / evaluation.horizon)
    assert F @ ac.natural_gradient(*arguments) == approx_array(evaluation.gradient)
    assert ac.sarsa_fixed_point(*arguments, psi) == approx_array(ac.compatible_critic(*arguments, "td"))
    assert ac.sarsa_fixed_point(*arguments, psi, critic_trace=1) == approx_array(
        ac.compatible_critic(*arguments)
    )
    both = ac.sarsa_fixed_point(*arguments, np.concatenate([psi, np.repeat(phi[:, None], 3, 1)], axis=-1))
    assert F @ both[:3] == approx_array(ac.actor_direction(*arguments, phi))
    q = np.where(mdp.available, evaluation.q, 0).ravel()
    assert ac.sarsa_fixed_point(*arguments) == approx_array(q)
    M, b = ac.sarsa_system(*arguments)
    assert M @ q == approx_array(b)


@quick
@given(seeds, kinds)
def test_tabular_policy_agrees_with_one_hot_features(seed, kind):
    (mdp, *_), _ = build_problem(seed, kind)
    theta = np.random.default_rng(seed).normal(size=15)
    policies = ac.Softmax.tabular(mdp), ac.Softmax(np.eye(15).reshape(5, 3, 15))
    for f in (ac.natural_gradient, ac.optimal_baseline, lambda *x: ac.estimator(*x, "return").variance):
        assert f(mdp, policies[0], theta) == approx_array(f(mdp, policies[1], theta))


def enumerate_episodes(mdp, pi, s):
    """Every episode from ``s`` of a model without cycles, as (probability, [(s, a, reward, s'), ...])."""
    if mdp.is_terminal[s]:
        yield 1.0, []
    for a, next_state in np.argwhere(mdp.P[s]):
        reward = mdp.outcomes.reward[mdp.outcomes.first[s * mdp.n_actions + a] + next_state - s - 1]
        for probability, rest in enumerate_episodes(mdp, pi, next_state):
            yield pi[s, a] * mdp.P[s, a, next_state] * probability, [(s, a, reward, next_state), *rest]


@pytest.mark.parametrize("gamma", [0.7, 1])
@pytest.mark.parametrize(
    ("kind", "options", "trace"),
    [
        ("return", {}, 1),
        ("baseline", {}, 1),
        ("td", {}, 0),
        ("n-step", {"n": 2}, 1),
        ("gae", {"actor_trace": 0.6}, 0.6),
        ("gae", {"actor_trace": 0.6, "n": 3}, 0.6),
    ],
)
def test_estimators_against_every_episode(gamma, kind, options, trace):
    rng = np.random.default_rng(6)
    P = rng.random((5, 2, 5)) * np.triu(np.ones((5, 5)), 1)[:, None]
    P[4] = 1
    mdp = ac.MDP(
        P / P.sum(-1, keepdims=True), rng.normal(size=P.shape) * (P < 1), gamma, [0.7, 0.3, 0, 0, 0], [4]
    )
    (policy, theta), w = build_random_policy(6, mdp), np.append(rng.normal(size=4), 0)
    pi, psi, v = policy.probabilities(theta), policy.score(theta), w * (kind != "return")

    def compute_term(path):
        deltas = [
            reward + gamma * v[next_state] - v[s] for s, _, reward, next_state in path[: options.get("n")]
        ]
        return psi[path[0][:2]] * sum((gamma * trace) ** k * delta for k, delta in enumerate(deltas))

    def compute_moments(distribution, statistic):
        rows = [
            (distribution[s] * p, statistic(path))
            for s in range(4)
            for p, path in enumerate_episodes(mdp, pi, s)
        ]
        probability, x = map(np.array, zip(*rows, strict=True))
        return probability @ x, np.cov(x.T, aweights=probability, ddof=0)

    estimate, evaluation = (
        ac.estimator(mdp, policy, theta, kind, w=w, **options),
        ac.evaluate(mdp, policy, theta),
    )
    mean, covariance = compute_moments(evaluation.occupancy, compute_term)
    assert estimate.mean == approx_array(mean)
    assert estimate.bias == approx_array(mean - evaluation.gradient / evaluation.horizon)
    assert estimate.covariance == approx_array(covariance)
    assert estimate.variance == approx_array(np.trace(covariance))
    mean, covariance = compute_moments(
        mdp.start, lambda path: sum(gamma**t * compute_term(path[t:]) for t in range(len(path)))
    )
    assert estimate.episode_mean == approx_array(mean)
    if "n" not in options:
        assert estimate.episode_covariance == approx_array(covariance)


@quick
@given(seeds, kinds)
def test_covariance_ordering_and_optimal_baseline(seed, kind):
    arguments, _ = build_problem(seed, kind)
    ordered = [ac.estimator(*arguments, name).covariance for name in ("advantage", "td", "baseline")]
    assert np.linalg.eigvalsh(np.diff(ordered, axis=0)).min() > -1e-10
    best = ac.optimal_baseline(*arguments)
    assert compute_finite_differences(
        lambda v: ac.estimator(*arguments, "baseline", w=v).variance, best, 0.1
    ) == approx_array(0 * best)


@pytest.mark.parametrize("name", METHODS)
def test_jacobians_against_finite_differences(name):
    (mdp, policy, theta), phi = build_problem(7)
    field = ac.MeanField(mdp, policy, phi, **build_choices(name, mdp))
    x = np.append(theta, field.fixed_point(theta) + 1)
    L = compute_finite_differences(
        lambda x: np.append(0.3 * field.actor(x[:3], x[3:]), field.critic(x[:3], x[3:])), x
    )
    assert field.jacobian(x[:3], x[3:], ratio=0.3) == approx_array(L, 1e-7)
    assert field.slow_jacobian(theta) == approx_array(compute_finite_differences(field.actor, theta), 1e-7)


@settings(quick, max_examples=60)
@given(seeds, st.integers(1, 3), st.integers(1, 4))
def test_first_unstable_against_a_scan(seed, k, m):
    rng = np.random.default_rng(seed)
    slow, fast = (x - x.T - x @ x.T - 0.1 * np.eye(len(x)) for x in (rng.normal(size=(n, n)) for n in (k, m)))
    L0 = linalg.block_diag(np.zeros((k, k)), fast)
    L1 = np.vstack([np.eye(k), rng.normal(size=(m, k))]) @ np.hstack([slow, 2 * rng.normal(size=(k, m))])

    def compute_spectral_abscissa(c):
        return np.linalg.eigvals(L0 + np.multiply.outer(c, L1)).real.max(axis=-1)

    ratio = find_stability_threshold(L0, L1, 1)
    assert compute_spectral_abscissa(np.geomspace(1e-5, min(0.9999 * ratio, 1e4), 500)).max() < 0
    assert ratio == np.inf or compute_spectral_abscissa(1.0001 * ratio) > 0


@pytest.mark.parametrize("objective", ["discounted", "average"])
def test_redundant_parameters_do_not_change_the_critical_ratio(objective):
    """The cycling model, an unreachable state with its own logit, and a feature that all actions share."""
    small, policy = ac.examples.cycling()
    P, features = np.pad(small.P, [(0, 1), (0, 0), (0, 1)]), np.pad(policy.features, [(0, 1), (0, 0), (0, 2)])
    P[2, :, 2], features[2, 0, 1], features[..., 2] = 1, 1, 5
    mdp = ac.MDP(P, np.vstack([small.R, [1, 2, 3]]), small.gamma, [0.5, 0.5, 0])
    field = ac.MeanField(mdp, ac.Softmax(features, policy.offset[[0, 0, 0]]), objective=objective)
    reference, theta = ac.MeanField(small, policy, objective=objective), field.equilibrium([0.3, 1, 2])
    ratio = reference.critical_ratio(0)
    assert theta[0] == approx_array(0)
    assert field.critical_ratio(theta) == approx_array(ratio)
    abscissae = [np.linalg.eigvals(reference.jacobian(0, ratio=c * ratio)).real.max() for c in (0.99, 1.01)]
    assert abscissae[0] < 1e-10 < abscissae[1]
    assert field.stationary_covariance(theta, 0.1)[0, 0] == approx_array(
        reference.stationary_covariance(0, 0.1)[0, 0]
    )


def test_a_critic_that_does_not_reach_the_actor_never_destabilises_it():
    mdp = ac.MDP(np.full((2, 3, 2), 0.5), [[0, 1, 0], [0, 2, 0]], 0.9)
    field = ac.MeanField(mdp, ac.Softmax(np.tile([[-1], [0], [1]], (2, 1, 1))))
    assert field.critical_ratio(0) == np.inf


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("dense_states", [150, 0])
def test_batches_and_sparse_chains_agree_with_single_dense_calls(name, dense_states, monkeypatch):
    rng = np.random.default_rng(8)
    P = np.eye(12)[(np.arange(12)[:, None, None] + [[1, 2], [0, 5]]) % 12].mean(axis=2)
    mdp = ac.MDP(P, rng.normal(size=(12, 2)) * (np.arange(12) < 11)[:, None], 0.9, terminal=[11])
    policy, thetas, phi = build_random_policy(8, mdp)[0], rng.normal(size=(2, 2, 3)), rng.normal(size=(12, 2))
    method = build_choices(name, mdp)
    calls = [
        lambda x, f=f, critic=critic: f(mdp, policy, x, critic, **method)
        for f in (ac.actor_direction, ac.td_fixed_point, ac.value_error, ac.best_fit)
        for critic in (None, phi)
    ]
    if name == "restart":
        calls += [
            lambda x: ac.estimator(mdp, policy, x, "gae", phi, actor_trace=0.5).covariance,
            lambda x: ac.estimator(mdp, policy, x, "return").variance,
            lambda x: ac.natural_gradient(mdp, policy, x),
            lambda x: ac.sarsa_fixed_point(mdp, policy, x, policy.features, critic_trace=0.5),
            lambda x: (
                ac.MeanField(mdp, policy, phi).flow(x, np.ones(2), ratio=1, times=[0.01], method="DOP853").w
            ),
        ]
    expected = [[[call(theta) for theta in row] for row in thetas] for call in calls]
    monkeypatch.setattr(chain, "MAX_DENSE_STATES", dense_states)
    for call, answer in zip(calls, expected, strict=True):
        assert call(thetas) == approx_array(answer)
