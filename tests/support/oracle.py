"""The definitions, solved by plain Gaussian elimination in 200 digits. For models of up to about 60 states.

Rows of P and pi are renormalised in that precision. An answer's `scale` holds, under the same names, the
scales that docs/exact.md defines.
"""

from types import SimpleNamespace

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 200


def to_mpmath(array):
    """An array of mpmath numbers, on which NumPy's arithmetic and `@` work."""
    return np.vectorize(mp.mpf, otypes=[object])(np.asarray(array, dtype=float))


def multiply_sparse(A, B):
    """`A @ B` for a matrix A, skipping its zeros."""
    return np.array([row[row != 0] @ B[row != 0] if row.any() else 0 * B[0] for row in A], dtype=object)


def invert_matrix(M):
    """Gauss-Jordan elimination with row swaps."""
    n = len(M)
    rows = np.hstack([M, to_mpmath(np.eye(n))])
    for k in range(n):
        pivot = k + abs(rows[k:, k]).argmax()
        rows[[k, pivot]] = rows[[pivot, k]]
        rows[k] /= rows[k, k]
        for i in k + 1 + np.flatnonzero(rows[k + 1 :, k]):
            rows[i] -= rows[k] * rows[i, k]
    for k in reversed(range(n)):
        for i in np.flatnonzero(rows[:k, k]):
            rows[i] -= rows[k] * rows[i, k]
    return rows[:, n:]


def _normalise_rows(array):
    array = to_mpmath(array)
    sums = array.sum(axis=-1, keepdims=True)
    return array / np.where(sums > 0, sums, 1)


def build_precise_model(mdp, pi, entropy=0):
    """Precise P[s, a, s'], pi, P_pi, and rewards that include -entropy log pi where pi > 0."""
    P, pi = _normalise_rows(mdp.P), _normalise_rows(pi)
    rewards = to_mpmath(np.where(mdp.available, mdp.R, 0))
    if entropy:
        rewards -= np.vectorize(mp.log)(np.where(pi > 0, pi, 1)) * entropy * ~mdp.is_terminal[:, None]
    return (
        P,
        pi,
        np.array([multiply_sparse(rows.T, weights) for rows, weights in zip(P, pi, strict=True)]),
        rewards,
    )


def _compute_advantages(mdp, P, pi, rewards, level, v, gamma, G, weights, min_scale):
    """The advantage and the tabular softmax's gradient, and then their scales."""
    s, a, successor = np.nonzero(mdp.P)
    increments = P[s, a, successor] * gamma * (v[successor] - v[s])
    advantage = rewards - level[:, None]
    bonus = rewards - np.where(mdp.available, mdp.R, 0)
    size = abs(advantage - bonus) + bonus
    np.add.at(advantage, (s, a), increments)
    np.add.at(size, (s, a), abs(increments))
    mean_size = (pi * size).sum(axis=1)
    successor_visits = multiply_sparse(P.reshape(-1, len(v)), G).reshape(P.shape)
    extra_visits = (successor_visits - (pi[..., None] * successor_visits).sum(axis=1, keepdims=True)) * gamma
    scale = size + (mean_size + min_scale)[:, None] + abs(extra_visits) @ mean_size * 1e-6
    mass, scores = weights[:, None] * pi, abs(np.eye(mdp.n_actions) - pi[:, None])
    gradient_scale = ((mass * scale)[..., None] * scores).sum(axis=1)
    return (
        {"advantage": np.where(mdp.available, advantage, -np.inf), "gradient": (mass * advantage).ravel()},
        {"advantage": scale, "gradient": gradient_scale.ravel()},
    )


def _build_result(values, scales):
    values, scales = ({k: np.array(x, dtype=float) for k, x in d.items()} for d in (values, scales))
    return SimpleNamespace(**values, scale=SimpleNamespace(**scales))


def evaluate_discounted(mdp, pi, entropy=0):
    """v, J, visits, advantage, and gradient (for a tabular softmax). At gamma = 1, pi must terminate."""
    P, pi, chain, rewards = build_precise_model(mdp, pi, entropy)
    gamma, start = mp.mpf(mdp.gamma), to_mpmath(mdp.start)
    G = invert_matrix(np.eye(mdp.n_states) - chain * gamma)
    v, scale = G @ (pi * rewards).sum(axis=1), G @ (pi * abs(rewards)).sum(axis=1)
    visits = start @ G * ~mdp.is_terminal
    min_scale = scale * np.minimum(1e-12, 1e-3 / G.sum(axis=1))  # stricter than documented on long horizons
    values, scales = _compute_advantages(mdp, P, pi, rewards, v * (1 - gamma), v, gamma, G, visits, min_scale)
    return _build_result(
        values | {"v": v, "J": start @ v, "visits": visits},
        scales | {"v": scale, "J": start @ scale, "visits": visits},
    )


def evaluate_average(mdp, pi, entropy=0):
    """gain, stationary, h, advantage and gradient, for a policy with one recurrent class."""
    P, pi, chain, rewards = build_precise_model(mdp, pi, entropy)
    S, live, start = mdp.n_states, ~mdp.is_terminal, _normalise_rows(mdp.start)
    chain = chain * live + np.outer(chain @ mdp.is_terminal + mdp.is_terminal, start)
    bordered = np.eye(S) - chain
    bordered[:, 0] = mp.mpf(1)
    nu = invert_matrix(bordered)[0]
    r = (pi * rewards).sum(axis=1)
    gain, regeneration = nu @ r, np.arange(S) == nu.argmax()
    G = (
        invert_matrix(np.eye(S) - chain * ~regeneration[:, None]) * ~regeneration * live
    )  # the expected visits before regeneration
    bonus = rewards - np.where(mdp.available, mdp.R, 0)
    h, cycle_cost = G @ (r - gain), G @ (pi * (abs(rewards - bonus - gain) + bonus)).sum(axis=1)
    values, scales = _compute_advantages(mdp, P, pi, rewards, live * gain, h, 1, G, nu, nu @ abs(r) * 1e-12)
    reachable = (G > 1e-150) | (nu > 1e-150) | np.eye(S, dtype=bool)
    h_scale = (reachable * cycle_cost).max(axis=1) + abs(gain) * 1e-12
    return _build_result(
        values | {"gain": gain, "stationary": nu, "h": h - nu @ h},
        scales | {"gain": nu @ (pi * abs(rewards)).sum(axis=1), "stationary": nu, "h": h_scale},
    )


def find_optimal_actions(mdp, actions):
    """The result of policy iteration from `actions`, which at gamma = 1 must terminate."""
    states, gamma = np.arange(mdp.n_states), mp.mpf(mdp.gamma)
    while True:
        P, _, chain, rewards = build_precise_model(mdp, np.eye(mdp.n_actions)[actions])
        v = invert_matrix(np.eye(mdp.n_states) - chain * gamma) @ rewards[states, actions]
        q = rewards + multiply_sparse(P.reshape(-1, len(v)), v).reshape(rewards.shape) * gamma
        q = np.where(mdp.available, q, -np.inf)
        better = q.max(axis=1) - v > abs(v).max() * 1e-120
        if not better.any():
            return actions
        actions = np.where(better, q.argmax(axis=1), actions)


def assert_six_digits(actual, expected, scale=None, name="the answer"):
    """Each entry is within a millionth of its scale, which by default is its own size."""
    actual, expected = np.asarray(actual, dtype=float), np.asarray(expected, dtype=float)
    with np.errstate(invalid="ignore"):
        is_close = (actual == expected) | (
            abs(actual - expected) <= 1e-6 * abs(expected if scale is None else scale) + 1e-150
        )
    assert is_close.all(), (
        f"{name} is {actual[~is_close]}, not {expected[~is_close]}, at {np.argwhere(~is_close).tolist()}"
    )


def assert_matches_oracle(evaluation, expected):
    """Every field that an evaluation shares with the oracle is within its documented tolerance."""
    for name, scale in vars(expected.scale).items():
        if name != "gradient" or hasattr(evaluation, name):
            assert_six_digits(getattr(evaluation, name), getattr(expected, name), scale, name)
