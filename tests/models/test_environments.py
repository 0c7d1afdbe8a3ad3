"""Tables that environments publish, and models run as environments."""

import re
import subprocess
import sys
from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal
from toy_text import TABLES

import acbook as ac

CLIFF = next(name for name, _ in TABLES if name.startswith("CliffWalking"))
MIDDLE = [0, 0, 1, 0, 0]


def build_walk_table():
    """A symmetric random walk over five states, which pays 1 at the right exit."""
    return {s: {0: [(0.5, t % 5, float(t == 5), t in (-1, 5)) for t in (s - 1, s + 1)]} for s in range(5)}


class TableEnv(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(5), gymnasium.spaces.Discrete(1)

    def __init__(self, **attributes):
        vars(self).update(attributes)


class TableWrapper(gymnasium.ObservationWrapper):
    """It changes observations, but publishes the resulting table."""

    P = property(lambda self: build_walk_table())
    isd = MIDDLE


def load_frozen_lake(**options):
    return ac.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.9, **options)


def normalise_rows(weights):
    return weights / weights.sum(axis=-1, keepdims=True).clip(1e-9)


def build_uniform_problem(mdp):
    return mdp, ac.Softmax.tabular(mdp), np.zeros(mdp.R.size)


def test_a_hole_and_the_goal_both_end_the_episode_but_keep_their_rewards():
    mdp = ac.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1", desc=["HSG"]), 1)
    down = slice(*mdp.outcomes.first[5:7])  # from the start it slips to either side, or stays
    assert mdp.outcomes.next[down].tolist() == [1, 3, 3]
    assert mdp.outcomes.reward[down].tolist() == [0, 0, 1]
    assert_allclose(mdp.P[1, 1], [0, 1 / 3, 0, 2 / 3])
    assert_allclose(mdp.payoffs[slice(*mdp.transitions.indptr[5:7])], [0, 0.5])
    assert set(ac.rollouts(*build_uniform_problem(mdp), steps=5, runs=200).rewards.ravel()) == {0, 1}


@pytest.mark.parametrize(
    ("name", "options", "gamma", "variance", "digits"),
    [("FrozenLake-v1", {"desc": ["HSG"]}, 1, 0.090278, 6), (CLIFF, {"is_slippery": True}, 0.9, 1364, 0)],
)
def test_the_td_variance_counts_rewards_that_share_a_next_state(name, options, gamma, variance, digits):
    env = gymnasium.make(name, **options)
    model = build_uniform_problem(ac.MDP.from_gymnasium(env, gamma))
    evaluation, psi = ac.evaluate(*model), model[1].score(model[2])
    v, weights, updates = evaluation.v, [], []
    for s, a in np.ndindex(len(v) - 1, 4):
        for p, next_state, reward, done in env.unwrapped.P[s][a]:
            weights.append(evaluation.occupancy[s] / 4 * p)
            updates.append((reward + gamma * v[next_state] * (not done) - v[s]) * psi[s, a])
    expected = np.cov(np.transpose(updates), aweights=weights, bias=True).trace()
    assert round(expected, digits) == variance
    assert_allclose(ac.diagnose(*model).td_variance, expected)


class RewardBonusWrapper(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.P = env.unwrapped.P  # the inner environment's table

    def step(self, action):
        state, reward, *rest = self.env.step(action)
        return state, reward + 1, *rest


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.TransformReward(env, lambda r: 100 * r),
        lambda env: wrappers.StickyAction(env, 0.25),
        lambda env: wrappers.TimeLimit(wrappers.ClipReward(env, 0, 0.5), 10),
        wrappers.FlattenObservation,
        RewardBonusWrapper,
    ],
)
def test_a_wrapper_that_changes_the_model_is_refused(wrap):
    env = wrap(gymnasium.make("FrozenLake-v1"))
    with pytest.raises(ValueError, match=r"Pass env\.unwrapped for the bare model"):
        ac.MDP.from_gymnasium(env, 0.9)
    assert_array_equal(ac.MDP.from_gymnasium(env.unwrapped).R, load_frozen_lake().R)


def test_a_transparent_wrapper_is_ignored():
    env = gymnasium.Wrapper(wrappers.RecordEpisodeStatistics(gymnasium.make("FrozenLake-v1")))
    assert_array_equal(ac.MDP.from_gymnasium(env).R, load_frozen_lake().R)


def test_a_subclass_with_another_step_is_refused():
    class Shaped(FrozenLakeEnv):
        step = RewardBonusWrapper.step

    with pytest.raises(ValueError, match=r"Shaped overrides the step.*pass env\.unwrapped\.P"):
        ac.MDP.from_gymnasium(Shaped())


def build_wrapper_with_table():
    env = gymnasium.Wrapper(TableEnv(initial_state_distrib=MIDDLE))
    env.P = build_walk_table()
    return env


@pytest.mark.parametrize(
    ("env", "start"),
    [
        (build_walk_table(), MIDDLE),
        ([[actions[0]] for actions in build_walk_table().values()], MIDDLE),
        (np.array([[actions[0]] for actions in build_walk_table().values()]), MIDDLE),
        (TableEnv(P=build_walk_table()), MIDDLE),
        (TableEnv(P=build_walk_table(), isd=MIDDLE), None),
        (TableEnv(P=build_walk_table(), isd=[1, 0, 0, 0, 0]), [*MIDDLE, 0]),
        (build_wrapper_with_table(), None),
        (wrappers.TimeLimit(TableWrapper(TableEnv()), 10), None),
    ],
)
def test_third_party_tables_load(env, start):
    best = ac.optimal(ac.MDP.from_gymnasium(env, 1, start=start))
    assert_allclose([best.J, *best.v], [0.5, *np.arange(1, 6) / 6, 0])


@pytest.mark.parametrize("next_state", [-1, None, 0, 7])
def test_the_next_state_of_a_terminated_outcome_is_ignored(next_state):
    assert ac.optimal(ac.MDP.from_gymnasium({0: {0: [(1, next_state, 1, True)]}}, 0.9)).J == 1


def test_as_env_takes_render_mode_none():
    mdp = ac.examples.stay_or_go().mdp
    assert_array_equal(ac.MDP.from_gymnasium(gymnasium.make(mdp.as_env().spec, render_mode=None)).P, mdp.P)
    with pytest.raises(ValueError, match="render_mode must be None"):
        gymnasium.make(mdp.as_env().spec, render_mode="human")


def test_missing_actions_are_unavailable_and_empty_states_terminal():
    table = {0: {1: [(1, 1, 2)]}, 1: {0: [(1, 2, 3, True)], 1: []}, 2: {}}
    mdp = ac.MDP.from_gymnasium(table, 1)
    assert mdp.available[:2].tolist() == [[False, True], [True, False]]
    assert ac.optimal(mdp).v.tolist() == [5, 3, 0, 0]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (TableEnv(P=build_walk_table()), "Pass start="),
        (gymnasium.make("Blackjack-v1"), "publishes no transition table"),
        ({"a": {0: [(1, "a", 0, False)]}}, "use MDP.from_transitions"),
        ({}, "must list outcomes"),
        (np.full((2, 2, 2), 0.5), "must list outcomes"),
        ({0: {0: [(1, 0, 0, 2)]}}, "P[0][0] lists (1, 0, 0, 2)"),
        ({0: {0: [(1, -1, 0, False)]}}, "P[0][0] lists (1, -1, 0, 0)"),
        ({0: {0: [(1, 0.5, 0, False)]}}, "P[0][0] lists (1, 0.5, 0, 0)"),
        ({0: {0: [(1, 1, 0, False)]}, 1: {}}, "State 1 has no available action"),
    ],
)
def test_invalid_table_is_refused(env, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ac.MDP.from_gymnasium(env)


@pytest.mark.parametrize("terminal", [[5], [5, 16], np.arange(16) == 5, np.arange(17) == 5])
def test_options_may_omit_the_appended_state(terminal):
    mdp = load_frozen_lake(start=np.eye(16)[4], state_names=list("abcdefghijklmnop"), terminal=terminal)
    assert mdp.start.tolist() == np.eye(17)[4].tolist()
    assert mdp.state_names[-2:] == ("p", "end")
    assert np.flatnonzero(mdp.is_terminal).tolist() == [5, 16]


@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((), lambda mdp, x: mdp.replace(start=x / x.sum()).start),
        ((4,), lambda mdp, x: mdp.replace(R=x).R),
        ((), lambda mdp, x: mdp.unroll(3, x).R),
        ((4,), lambda mdp, x: ac.evaluate_table(mdp, normalise_rows(x)).v),
        ((3,), lambda mdp, x: ac.td_fixed_point(*build_uniform_problem(mdp), x)),
        (
            (),
            lambda mdp, x: ac.td_fixed_point(
                *build_uniform_problem(mdp), np.eye(17)[:, :3], sampling=x / x.sum()
            ),
        ),
        ((), lambda mdp, x: ac.actor_direction(*build_uniform_problem(mdp), w=x, state_weights=x)),
        (
            (4,),
            lambda mdp, x: ac.actor_direction(
                *build_uniform_problem(mdp), w=x[:, 0], behaviour=normalise_rows(x), correction="none"
            ),
        ),
        ((4, 2), lambda mdp, x: ac.sarsa_fixed_point(*build_uniform_problem(mdp), x)),
        (
            (3,),
            lambda mdp, x: ac.simulate(*build_uniform_problem(mdp), critic=x, alpha=1, beta=0.1, steps=200).w,
        ),
    ],
)
def test_an_array_without_the_appended_state_is_padded(shape, call):
    padded = np.random.default_rng(0).random((17, *shape))
    padded[16] = 0
    assert_allclose(call(load_frozen_lake(), padded[:16]), call(load_frozen_lake(), padded))


def test_the_appended_state_adds_no_group_parameter():
    assert ac.Softmax.grouped(load_frozen_lake(), np.arange(16) // 4).features.shape == (17, 4, 16)


@pytest.mark.parametrize(
    "call",
    [
        lambda mdp: ac.evaluate(mdp, ac.Softmax(np.ones((16, 4, 2))), [0, 0]),
        lambda mdp: ac.evaluate(mdp, ac.Softmax.tabular(mdp), np.zeros(64)),
        lambda mdp: mdp.replace(P=np.full((16, 4, 16), 1 / 16)),
        lambda mdp: mdp.replace(R=np.zeros((16, 4, 16))),
    ],
)
def test_where_padding_is_not_possible_the_appended_state_is_explained(call):
    with pytest.raises(ValueError, match="appended"):
        call(load_frozen_lake())


MODELS = {
    "continuing": ac.examples.stay_or_go().mdp,
    "episodic": ac.examples.short_corridor().mdp,
    "unavailable actions": ac.examples.access_control(2).mdp,
    "random rewards": ac.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1", desc=["HSG"]), 1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mdp", MODELS.values(), ids=MODELS)
def test_as_env_passes_check_env_and_round_trips(mdp):
    check_env(mdp.as_env())
    reloaded = ac.MDP.from_gymnasium(gymnasium.make(mdp.as_env().spec, max_episode_steps=9))
    for name in ("gamma", "state_names", "action_names", "is_terminal", "available"):
        assert_array_equal(getattr(reloaded, name), getattr(mdp, name))
    for original_array, reloaded_array in zip(
        (mdp.start, *mdp.outcomes), (reloaded.start, *reloaded.outcomes), strict=True
    ):
        assert_allclose(original_array, reloaded_array, rtol=1e-15)


def test_as_env_samples_initial_states_and_outcomes():
    rows = [(0, 0, 2, 0.2, -1), (0, 0, 2, 0.7, 3), (0, 0, 1, 0.1, 0), (1, 0, 2, 1, 5)]
    env, n = ac.MDP.from_transitions(rows, terminal=2, start={0: 0.75, 1: 0.25}).as_env(), 4000
    env.reset(seed=0)
    counts = Counter((env.reset()[0], *env.step(0)[:3]) for _ in range(n))
    expected = {(s, next_state, r, next_state == 2): p * [0.75, 0.25][s] for s, _, next_state, p, r in rows}
    assert counts.keys() == expected.keys()
    for outcome, p in expected.items():
        assert abs(counts[outcome] - n * p) < 4 * np.sqrt(n * p * (1 - p))


def test_as_env_replaces_an_unavailable_action_by_the_first_available():
    env = ac.MDP([[[1], [1], [1]]], [[-np.inf, -2, -3]]).as_env()
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(1)
    assert env.reset()[1]["action_mask"].tolist() == [0, 1, 1]
    _, reward, *_, info = env.step(0)
    assert (reward, info["action"]) == (-2, 1)
    with pytest.raises(ValueError, match="action must be in"):
        env.step(-1)


def test_only_as_env_needs_gymnasium():
    code = "import sys; sys.modules['gymnasium'] = None; import acbook as ac\n"
    code += "ac.MDP.from_gymnasium([[[(1, 0, 0, True)]]]).as_env()"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.strip().endswith("as_env needs Gymnasium: pip install gymnasium")
