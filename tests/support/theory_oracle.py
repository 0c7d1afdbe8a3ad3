"""TD, its actor and their variances from the definitions, in 200 digits, and models to test them on."""

from types import SimpleNamespace

import numpy as np
from hard_models import MODELS, build_double_well, build_queue, build_rare_events, build_start_at_zero
from oracle import build_precise_model, invert_matrix, mp, multiply_sparse, to_mpmath
from random_models import build_random_mdp

import acbook as ac

CHAINS = MODELS | {
    "short wells": lambda: build_double_well(16, (0.2, 0.3), 0.99),
    "steep queue": lambda: build_queue(24, (0.01, 0.05), 0.9),
    "rare rewards": lambda: build_rare_events(3, decades=8),
    "random": lambda: ac.MDP((mdp := build_random_mdp(0, 6)).P, mdp.R, 0.9, build_start_at_zero(6)),
}


def build_features(name, S):
    """Independent features of the state index, of which there are at most S."""
    x = np.arange(S)
    return {
        "table": None,
        "groups": ac.group_features(x * min(4, S - 1) // S),
        "powers": np.vander(x, min(7, S - 1)),
        "bumps": np.exp(-((x[:, None] * 4 / S - np.arange(min(4, S - 1))) ** 2) * 3),
    }[name]


def solve_actor_critic(mdp, policy, theta, phi=None, sampling="restart", average=False):
    """The on-policy distribution, TD's fixed point and the moments of psi delta. All states must be sampled.

    Under average reward the values are centred, and no state may be terminal.
    """
    P, pi, chain, rewards = build_precise_model(mdp, policy.probabilities(theta, mdp))
    S, nonterminal, start = mdp.n_states, ~mdp.is_terminal, to_mpmath(mdp.start)
    gamma, r = mp.mpf(1 if average else mdp.gamma), (pi * rewards).sum(axis=1)
    if sampling == "restart":
        d = start @ invert_matrix(np.eye(S) - chain * gamma) * nonterminal
    else:
        bordered = (
            np.eye(S) - chain * nonterminal - np.outer(chain @ mdp.is_terminal + mdp.is_terminal, start)
        )
        bordered[:, 0] = mp.mpf(1)
        d = invert_matrix(bordered)[0] * nonterminal
    d = d / d.sum()
    gain = d @ r * average

    def solve_weighted_equations(phi, operator, y):
        T = phi.T * d
        M = multiply_sparse(T, operator)
        return phi @ (
            invert_matrix(M + np.diag(M.diagonal()) * mp.mpf("1e-140") + np.eye(len(M)) * mp.mpf("1e-170"))
            @ (T @ y)
        )

    def solve_td(phi):
        v = solve_weighted_equations(phi, phi - multiply_sparse(chain, phi) * gamma, r - gain)
        return v - d @ v * average

    phi = to_mpmath(np.eye(S)[:, nonterminal] if phi is None else phi * nonterminal[:, None])
    v, true = solve_td(phi), solve_td(to_mpmath(np.eye(S)[:, nonterminal]))
    centred = phi - d @ phi * average
    best = solve_weighted_equations(centred, centred, true)
    f = to_mpmath(np.eye(pi.size).reshape(*pi.shape, -1) if policy.features is None else policy.features)
    psi = f - np.array([multiply_sparse(rows.T, row) for rows, row in zip(f, pi, strict=True)])[:, None]
    s, a, next_state = np.nonzero(mdp.P)
    weights, delta = (
        (d[:, None] * pi)[s, a] * P[s, a, next_state],
        rewards[s, a] - gain + v[next_state] * gamma - v[s],
    )
    step = multiply_sparse(psi[s, a].T, weights * delta)
    advantage = (
        rewards - gain + multiply_sparse(P.reshape(-1, S), true).reshape(pi.shape) * gamma - true[:, None]
    )
    answers = {
        "distribution": d,
        "values": v,
        "best": best,
        "error": mp.sqrt(d @ (v - true) ** 2),
        "true": true,
        "step": step,
        "terms": multiply_sparse(abs(psi[s, a].T), weights * abs(delta)),
        "variance": (weights * delta**2) @ (psi[s, a] ** 2).sum(axis=1) - step @ step,
        "advantage": advantage,
    }
    if policy.features is not None:
        rows = psi.reshape(pi.size, -1)
        T = rows.T * (d[:, None] * pi).ravel()
        answers["compatible"] = psi @ (invert_matrix(T @ rows) @ (T @ advantage.ravel()))
    return SimpleNamespace(**{name: np.array(x, dtype=float) for name, x in answers.items()})


def build_polynomial_policy(mdp):
    """A policy whose logit of action 1 is a polynomial in the state index, and a theta for it."""
    S, A = mdp.R.shape
    logits = np.zeros((S, A, min(3, S - 1)))
    logits[:, 1] = np.vander(np.arange(S), logits.shape[2])
    return ac.Softmax(logits), np.random.default_rng(0).normal(size=logits.shape[2]) / logits.max(
        axis=(0, 1)
    ) / 3
