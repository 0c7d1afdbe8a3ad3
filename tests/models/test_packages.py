"""The loaders, against the packages whose models they read."""

import gymnasium
import mdptoolbox.example
import mdptoolbox.mdp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP
from random_models import build_random_mdp
from scipy import sparse
from toy_text import TABLES

import acbook as ac

TAXI = next(name for name, _ in TABLES if name.startswith("Taxi"))


@pytest.mark.parametrize(("name", "options"), [*TABLES, (TAXI, {"is_rainy": True})])
@pytest.mark.parametrize("gamma", [0.95, 1])
def test_every_toy_text_table_is_solved(name, options, gamma):
    env = gymnasium.make(name, **options)
    mdp, table = ac.MDP.from_gymnasium(env, gamma), env.unwrapped.P
    assert_allclose(mdp.start[:-1], env.unwrapped.initial_state_distrib)
    assert np.flatnonzero(mdp.is_terminal).tolist() == [len(table)]

    def compute_action_values(v):  # from the environment's transition table
        return np.array(
            [
                [sum(p * (r + gamma * v[t] * (not done)) for p, t, r, done in table[s][a]) for a in table[s]]
                for s in range(len(table))
            ]
        )

    best, uniform = ac.optimal(mdp), ac.evaluate(mdp, ac.Softmax.tabular(mdp), np.zeros(mdp.R.size))
    assert_allclose(best.v[:-1], compute_action_values(best.v).max(axis=1), atol=1e-9)
    assert_allclose(uniform.v[:-1], compute_action_values(uniform.v).mean(axis=1), rtol=1e-10, atol=1e-12)
    assert_allclose(ac.evaluate_table(mdp, np.eye(mdp.n_actions)[best.actions]).J, best.J)
    assert np.isfinite(uniform.gradient).all()
    if gamma == 1:
        average = ac.evaluate_average_table(mdp, uniform.policy)
        assert_allclose(average.gain, uniform.J / uniform.horizon)
        assert ac.optimal_average(mdp).gain > average.gain


def test_optimal_actions_earn_their_value_in_the_real_taxi():
    env = gymnasium.make(TAXI)
    best = ac.optimal(ac.MDP.from_gymnasium(env, 1))
    for seed in range(5):
        state, _ = env.reset(seed=seed)
        remaining_value, done = best.v[state], False
        while not done:
            state, reward, done, truncated, _ = env.step(best.actions[state])
            remaining_value -= reward
            assert not truncated
        assert_allclose(remaining_value, 0, atol=1e-9)


def test_a_table_that_is_not_the_dynamics_is_refused():
    with pytest.raises(ValueError, match="fickle"):
        ac.MDP.from_gymnasium(gymnasium.make(TAXI, fickle_passenger=True))
    env = gymnasium.make("FrozenLake-v1")
    env.unwrapped.P[2][1] = [(1.0, 16, 0, False)]
    with pytest.raises(ValueError, match=r"P\[2\]\[1\]"):
        ac.MDP.from_gymnasium(env)


@pytest.mark.parametrize("form", ["product", "pairs", "sparse pairs"])
def test_quantecon_model_has_the_same_optimum(form):
    source = build_random_mdp(0, 4, 4, unavailable=3)
    if form == "product":
        ddp = DiscreteDP(source.R.copy(), source.P.copy(), 0.9)
    else:
        s, a = np.random.default_rng(0).permutation(np.argwhere(source.available)).T
        Q = sparse.csr_matrix(source.P[s, a]) if form == "sparse pairs" else source.P[s, a]
        ddp = DiscreteDP(source.R[s, a], Q, 0.9, s, a)
    mdp, solution = ac.MDP.from_quantecon(ddp, start=source.start), ddp.solve()
    assert_array_equal(mdp.available, source.available)
    assert_allclose(ac.optimal(mdp).J, source.start @ solution.v)
    assert_array_equal(ac.optimal(mdp).actions, solution.sigma)


def to_sparse_list(array):
    return [sparse.csr_matrix(matrix) for matrix in array]


@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, list, to_sparse_list])
@pytest.mark.parametrize("reward_axes", [1, 2, 3])
def test_mdptoolbox_with_as_many_actions_as_states(form, reward_axes):
    rng = np.random.default_rng(0)
    A = 3 if reward_axes > 1 else 2  # pymdptoolbox itself cannot read R[s] when A = S
    P, R = rng.dirichlet(np.ones(3), (A, 3)), rng.normal(size=(3,) * reward_axes)
    solver = mdptoolbox.mdp.PolicyIteration(P, R, 0.9)
    solver.run()
    best = ac.optimal(ac.MDP.from_mdptoolbox(form(P), form(R) if reward_axes == 3 else R, 0.9))
    assert_allclose(best.v, solver.V)
    assert_array_equal(best.actions, solver.policy)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_mdptoolbox_forest_is_the_example(is_sparse):
    mdp, example = (
        ac.MDP.from_mdptoolbox(*mdptoolbox.example.forest(is_sparse=is_sparse)),
        ac.examples.forest().mdp,
    )
    assert_allclose(mdp.P, example.P)
    assert_allclose(mdp.R, example.R)


def test_wrong_layouts_are_refused():
    P, R = mdptoolbox.example.forest()
    with pytest.raises(ValueError, match=r"P must hold one \(S, S\) matrix for each action"):
        ac.MDP.from_mdptoolbox(P.transpose(1, 0, 2), R)
    with pytest.raises(ValueError, match=r"R must have shape \(3,\), \(3, 2\) or \(2, 3, 3\)"):
        ac.MDP.from_mdptoolbox(P, R.T)
    with pytest.raises(TypeError, match="ddp must be"):
        ac.MDP.from_quantecon(P)
