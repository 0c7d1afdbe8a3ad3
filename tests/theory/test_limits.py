"""Large models, extreme policies and bad input."""

import pickle
import tracemalloc

import numpy as np
import pytest
from pytest import approx
from scipy import sparse

import acbook as ac

STAY_OR_GO = ac.examples.stay_or_go()


@pytest.fixture(scope="module")
def large_problem():
    S, rng = 20_000, np.random.default_rng(0)
    indices = np.repeat(np.arange(2 * S), 5), rng.integers(S, size=10 * S)
    P = sparse.csr_array((np.full(10 * S, 0.2), indices), (2 * S, S))
    mdp = ac.MDP(P, rng.normal(size=(S, 2)) * (np.arange(S) < S - 1)[:, None], 0.9, terminal=[S - 1])
    return mdp, ac.Softmax.tabular(mdp), rng.normal(size=2 * S)


def test_a_large_model_stays_sparse(large_problem):
    evaluation, phi = ac.evaluate(*large_problem), ac.group_features(np.arange(20_000) % 4)
    tracemalloc.start()
    direction, natural = ac.actor_direction(*large_problem), ac.natural_gradient(*large_problem)
    biased, bias = ac.actor_direction(*large_problem, phi), ac.bias_from_error(*large_problem, phi)
    distribution = ac.state_law(*large_problem, sampling="unbroken")
    variances = [ac.estimator(*large_problem, kind).variance for kind in ("advantage", "td", "baseline")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # one dense matrix over the states would take 3.2e9 bytes
    np.testing.assert_allclose(direction, evaluation.gradient / evaluation.horizon, atol=1e-14)
    np.testing.assert_allclose(biased - bias, direction, atol=1e-14)
    np.testing.assert_allclose(distribution, ac.evaluate_average(*large_problem).stationary, atol=1e-12)
    assert natural @ direction > 0
    assert variances == sorted(variances)


@pytest.mark.parametrize(
    "call",
    [
        ac.td_system,
        ac.sarsa_system,
        ac.fisher_matrix,
        ac.mixing_time,
        ac.visit_score,
        ac.td_bias_coefficient,
        lambda *x: ac.td_stationary_mean(*x, beta=0.1),
        lambda *x: ac.estimator(*x, "td").covariance,
        lambda *x: ac.MeanField(*x[:2]).jacobian(x[2]),
        lambda *x: ac.MeanField(*x[:2]).equilibrium(x[2]),
        lambda *x: ac.MeanField(*x[:2]).long_run_covariance(x[2]),
    ],
)
def test_dense_work_is_refused_with_its_size(large_problem, call):
    with pytest.raises(ValueError, match=r"would need a dense [\d,]+ x [\d,]+ matrix \([\d,]+ MiB\)"):
        call(*large_problem)


@pytest.mark.parametrize("sampling", ["restart", "unbroken"])
@pytest.mark.parametrize("critic", [None, np.eye(2)])
def test_a_state_whose_probability_underflows_keeps_its_value(sampling, critic):
    assert ac.td_fixed_point(*STAY_OR_GO, -1000, critic, sampling=sampling) == approx([10, 13])
    assert ac.actor_direction(*STAY_OR_GO, -1000, critic, sampling=sampling) == approx([0])


@pytest.mark.parametrize("sampling", ["restart", "unbroken"])
def test_an_unreachable_nonterminating_state_changes_nothing(sampling):
    small, policy = ac.examples.short_corridor()
    P = np.pad(small.P, [(0, 1), (0, 0), (0, 1)])
    P[4, :, 4] = 1
    mdp = ac.MDP(P, -np.ones((5, 2)), 1, [1, 0, 0, 0, 0], [3])
    arguments = mdp, ac.Softmax(policy.features[[0, 1, 2, 3, 0]]), 0.5
    expected = ac.actor_direction(small, policy, 0.5, sampling=sampling)
    assert ac.actor_direction(*arguments, sampling=sampling) == approx(expected)
    assert ac.actor_direction(*arguments, np.eye(5), sampling=sampling) == approx(expected)
    assert ac.td_fixed_point(*arguments, w=np.full(5, 7), sampling=sampling)[3:] == approx([7, 7])
    assert ac.mixing_time(*arguments) == ac.mixing_time(small, policy, 0.5)
    with pytest.raises(ValueError, match="from state 4 the policy never terminates"):
        ac.actor_direction(*arguments, sampling=[0, 0, 0, 0, 1])


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"sampling": "online"}, "must be one of 'restart'"),
        ({"sampling": [0.5, 0.6]}, "sum of sampling"),
        ({"gain_rate": 2}, "objective='average'"),
        ({"replay": 5, "correction": "none"}, "does not support replay"),
        ({"sampling": "restart", "objective": "average"}, "use sampling='unbroken'"),
        ({"sampling": [0.5, 0.5], "critic_trace": 0.5}, "need a trajectory"),
        ({"behaviour": [[0.5, 0.5]] * 2}, "name the correction"),
        ({"behaviour": [[1, 0]] * 2, "correction": "ratios"}, r"behaviour\[0, 1\] is 0"),
        ({"state_weights": [1, -1]}, r"state_weights\[1\] is -1"),
        ({"state_weights": [0, 0]}, "0 in every state"),
        ({"actor_trace": 1.5}, "actor_trace is 1.5"),
        ({"w": [1, 2, 3]}, r"w must have shape \(..., 2\)"),
        ({"w": [1, 2, 3], "gain": 3, "objective": "average"}, "given twice"),
        ({"w": [1, np.nan]}, r"w\[1\] is nan"),
        ({"w": [1, 2], "q": np.zeros((2, 2))}, "q replaces the TD error"),
        ({"critic": [[1], [2], [3]]}, "critic must have shape"),
        ({"critic": ac.Sarsa()}, "use MeanField"),
        ({"samplng": "unbroken"}, "samplng"),
    ],
)
def test_invalid_choices_are_named_in_the_error(choices, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ac.actor_direction(*STAY_OR_GO, 0, **choices)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda field: field.critical_ratio(0), "no interior equilibrium"),
        (lambda field: field.jacobian([[0], [1]]), "not a batch"),
        (lambda field: field.slow_flow(0, times=[2, 1]), "times must increase"),
        (lambda field: field.slow_flow(3, times=[1], box=(-1, 1)), "inside box"),
        (lambda field: field.slow_flow(0, times=[1], box=1), r"box must be \(low, high\)"),
        (lambda field: field.flow(0, [0, 0], ratio=-1, times=[1]), "ratio is -1"),
        (lambda _: ac.MeanField(*STAY_OR_GO, actor_trace=0.5).long_run_covariance(0), "without traces"),
        (lambda _: ac.estimator(*STAY_OR_GO, 0, "n-step"), "n is required"),
        (lambda _: ac.estimator(*STAY_OR_GO, 0, "td", actor_trace=0.5), "only if kind='gae'"),
        (lambda _: ac.occupancy_ratios(*STAY_OR_GO, 0, [[1, 0]] * 2), "visits state 'away'"),
    ],
)
def test_invalid_calls_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(ac.MeanField(*STAY_OR_GO))


def test_a_diverging_critic_stops_the_flow():
    choices = {"behaviour": ac.examples.sticky_behaviour(), "correction": "ratios"}
    field = ac.MeanField(*ac.examples.w_to_2w(), ac.examples.ONE_TWO_FEATURES, **choices)
    assert field.flow(40, 1, ratio=0, times=[5]).w[0] == approx([np.e])
    with pytest.raises(ValueError, match="diverges"):
        field.flow(40, 1e99, ratio=0, times=[1e4])


@pytest.mark.parametrize("logit", [20, 45, 1000])
@pytest.mark.parametrize("critic", [None, [[2], [1]]])
def test_saturation_in_one_state_is_no_equilibrium(logit, critic):
    """In the state 'away' both actions have one value, so its part of the field is 0 for every theta."""
    for policy in ac.Softmax.tabular(STAY_OR_GO.mdp), ac.Softmax(np.eye(4).reshape(2, 2, 4)):
        field = ac.MeanField(STAY_OR_GO.mdp, policy, critic)
        assert not field.is_equilibrium([0, logit, 0, 0])
        with pytest.raises(ValueError, match="No equilibrium"):
            field.equilibrium([0, logit, 0, 0])


def test_an_estimator_copies_theta():
    theta = np.zeros(1)
    estimator = ac.estimator(*STAY_OR_GO, theta, "td")
    theta += 2
    assert estimator.variance == ac.estimator(*STAY_OR_GO, 0, "td").variance


@pytest.mark.parametrize("trace", [0, 0.5, 1])
def test_an_estimator_keeps_a_batch_of_weights(trace):
    estimator = ac.estimator(*STAY_OR_GO, 0, "gae", w=np.arange(6).reshape(3, 2), actor_trace=trace)
    assert estimator.mean.shape == estimator.bias.shape == estimator.episode_mean.shape == (3, 1)


def test_sarsa_refuses_features_under_the_name_critic():
    for function in (ac.sarsa_system, ac.sarsa_fixed_point):
        with pytest.raises(TypeError, match="as features"):
            function(*STAY_OR_GO, 0, critic=[[1], [2]])


def test_results_that_hold_sparse_factors_can_be_pickled():
    S, rng = 300, np.random.default_rng(0)
    mdp = ac.MDP(sparse.eye_array(S, format="csr")[rng.integers(S, size=2 * S)], rng.normal(size=(S, 2)), 0.9)
    model = mdp, ac.Softmax.tabular(mdp), np.zeros(2 * S)
    evaluation, estimator = pickle.loads(pickle.dumps((ac.evaluate(*model), ac.estimator(*model, "td"))))
    assert evaluation.gradient == approx(10 * estimator.mean)


def test_episode_moments_require_every_initial_state_to_be_sampled():
    mdp, policy = ac.examples.aliased_fork()
    estimator = ac.estimator(mdp.replace(start=[0.5, 0.5, 0, 0]), policy, [0, 0], "td", sampling=[0, 1, 0, 0])
    for field in ("episode_mean", "episode_covariance"):
        with pytest.raises(ValueError, match="can start in state 's0'"):
            getattr(estimator, field)


def test_follow_on_moments_takes_the_keywords_of_an_emphatic_simulation():
    behaviour = [[0.5, 0.5]] * 2
    assert ac.follow_on_moments(*STAY_OR_GO, 0, behaviour, correction="emphatic").mean == approx(10)
    with pytest.raises(ValueError, match="correction must be one of 'emphatic'"):
        ac.follow_on_moments(*STAY_OR_GO, 0, behaviour, correction="ratios")


def test_a_constant_added_to_the_rewards_makes_no_equilibrium():
    mdp, policy = ac.examples.cycling()
    field = ac.MeanField(ac.MDP(mdp.P, mdp.R + 1e7, mdp.gamma), policy)
    assert field.is_equilibrium(0) and not field.is_equilibrium(0.5)
