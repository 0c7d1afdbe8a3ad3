"""Seeded random models for the tests."""

import numpy as np

import acbook as ac


def build_random_mdp(seed, n_states=5, n_actions=3, gamma=0.9, terminal=0, unavailable=0):
    """A dense MDP with rewards R[s, a, s'] and a nonuniform initial-state distribution.

    The last `terminal` states are terminal, and `unavailable` pairs (never action 0) have reward -inf.
    Both are counts, and True counts as 1. Every policy terminates if there is a terminal state.
    """
    rng = np.random.default_rng(seed)
    live = n_states - int(terminal)
    P = rng.dirichlet(np.ones(n_states), size=(n_states, n_actions))
    R = rng.normal(size=(n_states, n_actions, 1)) + 0.5 * rng.normal(size=P.shape)
    R[live:] = 0
    for pair in rng.permutation(live * (n_actions - 1))[: int(unavailable)]:
        R[pair % live, 1 + pair // live] = -np.inf
    start = np.append(rng.dirichlet(np.full(live, 2.0)), np.zeros(n_states - live))
    return ac.MDP(P, R, gamma, start=start, terminal=range(live, n_states))


def build_random_policy(seed, mdp, n_params=3):
    """A softmax with shared parameters and an offset, and a theta for it."""
    rng = np.random.default_rng([seed, 1])
    policy = ac.Softmax(rng.normal(size=(*mdp.R.shape, n_params)), 0.5 * rng.normal(size=mdp.R.shape))
    return policy, 0.5 * rng.normal(size=n_params)
