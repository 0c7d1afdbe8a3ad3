"""The generator, the alias tables and rollouts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import build_random_mdp, build_random_policy
from scipy import stats

import acbook as ac
from acbook.sampled.alias_tables import AliasTables, compute_aliases, get_alias_tables
from acbook.sampled.rng import DRAW_RANGE, RandomStream, create_stream_states


def draw_integers(states, n):
    stream = RandomStream(states)
    return np.stack([stream.draw_integer() for _ in range(n)], axis=-1)


def test_generator_matches_splitmix64_test_vector():
    halves = draw_integers(np.array([1234567], np.uint64), 6)[0].tolist()
    words = [high << 32 | low for high, low in zip(halves[::2], halves[1::2], strict=True)]
    assert words == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]  # its published test vector


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["seeds", "runs", "steps"])
def test_adjacent_draws_are_independent(axis):
    uniform = draw_integers(np.stack([create_stream_states(seed, 64) for seed in range(64)]), 64)
    assert (
        len(np.unique(uniform)) > uniform.size - 40
    )  # 8 collisions are expected; shared streams give thousands
    cells = np.moveaxis(uniform >> 28, axis, 0)
    pairs = np.bincount((16 * cells[::2] + cells[1::2]).ravel(), minlength=256)
    assert 1e-6 < stats.chisquare(pairs).pvalue < 1 - 1e-6


weights = st.lists(st.floats(1e-12, 1) | st.just(0.25), min_size=1, max_size=30)


@settings(derandomize=True, deadline=None)
@given(st.lists(weights, min_size=1, max_size=6))
def test_alias_tables_reproduce_row_probabilities(rows):
    sizes = [len(row) for row in rows]
    probabilities = np.concatenate([np.divide(row, sum(row)) for row in rows])
    thresholds, aliases = compute_aliases(probabilities, np.cumsum([0, *sizes]))
    row_of = np.repeat(range(len(rows)), sizes)
    assert (row_of[aliases] == row_of).all() and (thresholds >= 0).all()
    mass = thresholds + np.bincount(aliases, DRAW_RANGE - thresholds, len(aliases))
    np.testing.assert_allclose(
        mass / DRAW_RANGE / np.repeat(sizes, sizes), probabilities, rtol=0, atol=1 / DRAW_RANGE
    )


@pytest.mark.parametrize("n", [3, 2000])
def test_float32_rows_never_leave_the_state_space(n):
    P = np.random.default_rng(0).random((n, 1, n), np.float32) if n > 3 else np.ones((3, 1, 3), np.float32)
    mdp = ac.MDP(P / P.sum(-1, keepdims=True), np.ones((n, 1)), gamma=0.9)
    states = ac.rollouts(mdp, ac.Softmax.tabular(mdp), np.zeros(n), steps=100, runs=1000).states
    assert np.array_equal(np.unique(states), np.arange(n))


def test_mean_rollout_return_equals_the_action_value():
    mdp = build_random_mdp(1, gamma=0.8, terminal=1, unavailable=2)
    policy, theta = build_random_policy(1, mdp)
    result = ac.rollouts(mdp, policy, theta, steps=90, runs=20_000, start=np.eye(5)[2], first_action=0)
    returns = result.rewards @ 0.8 ** np.arange(90)
    assert abs(returns.mean() - ac.evaluate(mdp, policy, theta).q[2, 0]) < 5 * stats.sem(returns) < 0.1
    assert mdp.available[result.states[:, :-1], result.actions].all()
    ended = mdp.is_terminal[result.states]
    assert (np.diff(ended.astype(int)) >= 0).all() and not result.rewards[ended[:, :-1]].any()


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_random_rewards_are_sampled_from_their_support(backend):
    rows = [(0, 0, 0, 0.25, 1), (0, 0, 0, 0.75, -3)]
    mdp = ac.MDP.from_transitions(rows, gamma=0)
    model = mdp, ac.Softmax.tabular(mdp), [0]
    learned = ac.simulate(*model, alpha=0, beta=1, steps=50, runs=400, backend=backend).w[:, 1:]
    for rewards in (learned, ac.rollouts(*model, steps=50, runs=400).rewards):
        assert set(rewards.ravel()) == {1, -3}
        assert stats.binomtest(int((rewards == 1).sum()), rewards.size, 0.25).pvalue > 1e-6


@pytest.mark.parametrize(
    ("weights", "expected_range"),
    [
        ([1] * 7, (0, 7)),
        ([0, 0, 1, 1, 1, 0, 0], (2, 3)),
        ([0, 0, 0, 0, 0, 0, 1], (6, 1)),
        ([1, 0, 1, 0, 0, 0, 0], None),
        ([1, 1 + 1e-6, 0, 0, 0, 0, 0], None),
    ],
)
def test_uniform_initial_distribution_matches_its_alias_table(weights, expected_range, monkeypatch):
    mdp = build_random_mdp(0, 7, 2, gamma=0.5).replace(start=np.divide(weights, sum(weights)))
    tables = get_alias_tables(mdp)
    assert tables.find_uniform_range(14) == expected_range
    if expected_range:
        edges = (
            np.arange(expected_range[1])[:, None] * DRAW_RANGE // expected_range[1] + [-1, 0, 1]
        ).ravel() % DRAW_RANGE
        states = tables.sample_state(14, edges)
        np.testing.assert_array_equal(states, expected_range[0] + (edges * expected_range[1] >> 32))

    def simulate_td():
        return ac.simulate(mdp, ac.Softmax.tabular(mdp), np.zeros(14), alpha=0.1, beta=0.1, steps=50, runs=9)

    direct = simulate_td()
    monkeypatch.setattr(AliasTables, "find_uniform_range", lambda *_: None)
    np.testing.assert_allclose(direct.w, simulate_td().w, atol=1e-12)
