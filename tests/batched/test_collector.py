"""``RolloutCollector`` samples the model's dynamics, reproducibly, on every backend."""

import tracemalloc

import numpy as np
import pytest
from random_models import build_random_mdp
from scipy import stats

import acbook as ac

SAMPLE_FIELDS = "states actions rewards next_states terminated truncated episode_steps action_probabilities"
MDP = build_random_mdp(0, terminal=1, unavailable=3)


def create_policies(mdp, runs, seed=0):
    return ac.compute_softmax(np.random.default_rng(seed).normal(size=(runs, *mdp.R.shape)), mdp)


def test_corridor_batches_follow_terminations_and_time_limit():
    P = np.eye(4)[[1, 2, 3, 3]][:, None]
    mdp = ac.MDP(P, [[1], [2], [3], [0]], gamma=0.9, start=[1, 0, 0, 0], terminal=[3])
    for time_limit, length in (None, 3), (2, 2), (3, 3):
        collector = ac.RolloutCollector(mdp, time_limit=time_limit)
        for first in (0, 5):
            batch, expected = collector.collect(np.ones((4, 1)), 5), np.arange(first, first + 5) % length
            assert batch.states.tolist() == batch.episode_steps.tolist() == [[expected.tolist()]]
            assert batch.next_states.tolist() == batch.rewards.tolist() == [[(expected + 1).tolist()]]
            np.testing.assert_array_equal(batch.terminated[0, 0], expected == 2)
            np.testing.assert_array_equal(batch.truncated[0, 0], (expected == 1) & (length == 2))


@pytest.mark.parametrize("n_actions", [3, 12])
def test_transition_frequencies_match_each_runs_policy(n_actions):
    mdp = build_random_mdp(1, n_actions=n_actions, terminal=1, unavailable=3)
    pi = create_policies(mdp, 2)
    batch = ac.RolloutCollector(mdp, runs=2, envs=100, time_limit=7).collect(pi, 2000)
    for run in range(2):
        counts = np.zeros(mdp.P.shape)
        np.add.at(counts, (batch.states[run], batch.actions[run], batch.next_states[run]), 1)
        expected = counts.sum(axis=(1, 2), keepdims=True) * pi[run, ..., None] * mdp.P
        assert np.all(abs(counts - expected) <= 5 * np.sqrt(expected) + 3 * (expected > 0))
        initial_counts = np.bincount(batch.states[run][batch.episode_steps[run] == 0])
        assert stats.chisquare(initial_counts, initial_counts.sum() * mdp.start[:-1]).pvalue > 1e-6
        np.testing.assert_array_equal(
            batch.action_probabilities[run], pi[run, batch.states[run], batch.actions[run]]
        )


def test_random_rewards_are_sampled_with_rare_outcomes():
    mdp = ac.MDP.from_transitions([(0, 0, 0, 0.999, 0), (0, 0, 0, 0.001, 1000)], gamma=0.5)
    rewards = ac.RolloutCollector(mdp, envs=1000).collect(np.ones(mdp.R.shape), 1000).rewards
    assert set(rewards.ravel()) == {0, 1000}
    assert abs(np.count_nonzero(rewards) - 1000) < 5 * np.sqrt(1000)


@pytest.mark.backend_agreement
@pytest.mark.parametrize("n_actions", [1, 3, 12])
def test_samples_depend_only_on_seed_and_run_index(n_actions):
    mdp = build_random_mdp(2, n_actions=n_actions, terminal=1)
    pi, options = create_policies(mdp, 11), {"envs": 3, "time_limit": 4, "seed": 7}
    expected = ac.RolloutCollector(mdp, runs=11, backend="numpy", **options).collect(pi, 9)
    for runs, envs in (1, 1), (2, 3), (11, 3):
        collector = ac.RolloutCollector(mdp, runs=runs, backend="numba", **options | {"envs": envs})
        batches = collector.collect(pi[:runs], 2), collector.collect(pi[:runs], 7)
        for name in SAMPLE_FIELDS.split():
            actual = np.concatenate([getattr(batch, name) for batch in batches], axis=-1)
            np.testing.assert_array_equal(actual, getattr(expected, name)[:runs, :envs])
    other_seed = ac.RolloutCollector(mdp, runs=11, **options | {"seed": 8}).collect(pi, 9)
    assert not np.array_equal(other_seed.states, expected.states)


def test_batch_is_unaffected_by_later_changes_to_the_policy_array():
    pi = create_policies(MDP, 2)
    batch = ac.RolloutCollector(MDP, runs=2).collect(pi, 5)
    expected = batch.compute_logit_gradient(1)
    pi[:] = 0
    np.testing.assert_array_equal(batch.compute_logit_gradient(1), expected)


def test_group_returns_and_rloo_gradient_match_exact_evaluation():
    policy, logits = ac.Softmax.tabular(MDP), np.random.default_rng(0).normal(size=MDP.R.shape)
    evaluation = ac.evaluate(MDP, policy, logits.ravel())
    groups = ac.RolloutCollector(MDP, runs=100, envs=100).collect_groups(ac.compute_softmax(logits, MDP), 4)
    assert (groups.states[..., 0] == groups.states[..., :1, 0]).all()
    assert not groups.rewards[~groups.mask].any() and (np.diff(groups.mask.astype(int)) <= 0).all()
    means = groups.returns.mean(axis=(1, 2))
    assert abs(means.mean() - evaluation.J) < 5 * stats.sem(means)
    for baseline, factor, rejected in ("leave_one_out", 1, 0.75), ("mean", 0.75, 1):
        advantages = ac.compute_group_advantages(groups.returns, baseline)
        gradients = groups.compute_logit_gradient(advantages).reshape(100, -1)
        tolerance = 5 * stats.sem(gradients) + 1e-12
        assert np.all(abs(gradients.mean(axis=0) - factor * evaluation.gradient) <= tolerance)
        assert np.any(abs(gradients.mean(axis=0) - rejected * evaluation.gradient) > tolerance)


def test_groups_are_independent_of_other_runs_and_respect_the_time_limit():
    pi = create_policies(MDP, 50)
    collectors = ac.RolloutCollector(MDP, runs=50, envs=2), ac.RolloutCollector(MDP, runs=1, envs=2)
    for _ in range(3):
        many, single = (collector.collect_groups(pi[: collector.runs], 3) for collector in collectors)
        np.testing.assert_array_equal(many.returns[:1], single.returns)
    limited = ac.RolloutCollector(MDP, runs=50, time_limit=5).collect_groups(pi, 3)
    assert limited.mask.sum(axis=-1).max() == limited.mask.shape[-1] == 5


def test_minibatches_partition_each_run_and_are_reproducible():
    def list_minibatches(runs):
        batch = ac.RolloutCollector(MDP, runs=runs, envs=2).collect(create_policies(MDP, 1)[0], 5)
        positions = np.broadcast_to(np.arange(10.0).reshape(2, 5), batch.states.shape)
        minibatches = list(batch.iterate_minibatches(positions, batch.states, count=3, epochs=2))
        assert all((minibatch.states == states).all() for minibatch, _, states in minibatches)
        return np.concatenate([part for _, part, _ in minibatches], axis=1).reshape(runs, 2, 10)

    orders = list_minibatches(3000)
    assert (np.sort(orders) == np.arange(10)).all()
    np.testing.assert_array_equal(list_minibatches(2), orders[:2])
    first_pairs = (10 * orders[:, 0, 0] + orders[:, 1, 0]).astype(int)
    assert stats.chisquare(np.bincount(first_pairs, minlength=100)).pvalue > 1e-6


def test_diverged_run_gives_nan_and_leaves_the_others_unchanged():
    pi = create_policies(MDP, 3)
    expected = ac.compute_gae(ac.RolloutCollector(MDP, runs=3).collect(pi, 6), np.ones(5), 0.9)
    pi[1, 2] = np.nan
    actual = ac.compute_gae(ac.RolloutCollector(MDP, runs=3).collect(pi, 6), np.ones(5), 0.9)
    assert np.isnan(actual[1]).all()
    np.testing.assert_allclose(actual[[0, 2]], expected[[0, 2]], rtol=1e-14)


def test_memory_does_not_grow_with_the_number_of_batches():
    collector, pi, peaks = ac.RolloutCollector(MDP, runs=20, envs=20), create_policies(MDP, 20), []
    for count in (1, 10, 100):
        tracemalloc.start()
        for _ in range(count):
            collector.collect(pi, 20)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


PI = create_policies(MDP, 1)[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.collect(PI.T, 3), r"probabilities must have shape \(5, 3\), or \(2, 5, 3\)"),
        (lambda c: c.collect(2 * PI, 3), "sum of probabilities"),
        (lambda c: c.collect(np.full((5, 3), 1 / 3), 3), "unavailable"),
        (lambda c: c.collect(PI * np.nan, 3), "NaN in every run"),
        (lambda c: c.collect(PI, 0), "steps must be"),
        (lambda c: c.collect(PI, 10**10), "GiB"),
        (lambda c: c.collect_groups(PI, 10**10), "GiB"),
        (lambda c: c.collect(PI, 3).compute_logit_gradient(np.ones(3)), "weights must be"),
        (lambda c: c.collect(PI, 3).compute_ratios(np.log(PI + 1)), "sum of probabilities"),
        (lambda c: ac.compute_gae(c.collect(PI, 3), np.ones((5, 1)), 1), "values must have shape"),
        (lambda c: ac.compute_gae(c.collect(PI, 3), np.ones(5), 95), "gae_lambda is 95"),
        (lambda c: ac.compute_softmax(np.zeros(15), MDP), "logits must end in"),
        (lambda c: ac.RolloutCollector(MDP, runs=10**10), "GiB"),
        (lambda c: ac.RolloutCollector(MDP, backend="jax"), "backend must be"),
        (lambda c: ac.RolloutCollector(build_random_mdp(0)).collect_groups(PI, 2), "time_limit"),
    ],
)
def test_invalid_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(ac.RolloutCollector(MDP, runs=2))


def test_policy_that_never_terminates_is_refused_in_groups():
    mdp = ac.MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, 0], [0, 0]], gamma=0.9, terminal=[1])
    with pytest.raises(ac.NoAnswer, match="has not ended"):
        ac.RolloutCollector(mdp).collect_groups([[1, 0], [0, 0]], 2)
