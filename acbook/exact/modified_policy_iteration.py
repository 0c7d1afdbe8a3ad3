"""Modified policy iteration in float64, with a certificate of six digits from the Bellman residual."""

import math
from collections.abc import Callable

import numpy as np

from acbook._numerics.factorisation import Chains
from acbook._numerics.resolvent import SHORT_HORIZON, ResolventSolver
from acbook.exact import chain
from acbook.models.mdp import MDP
from acbook.models.validation import Array, Indices, Mask

TOLERANCE = 1e-13  # of the residual's span, relative to the largest value
MAX_ITERATIONS = 60
SWEEPS_PER_CHECK = 4


@np.errstate(over="ignore", invalid="ignore")
def run_modified_policy_iteration(mdp: MDP, gamma: float) -> tuple[Array | None, Indices]:
    """Return the optimal values, or ``None`` if they are not certified, and the greedy actions."""
    S, A = mdp.R.shape
    is_deterministic = np.diff(mdp.transitions.indptr).max() <= 1
    P = mdp.P.reshape(S * A, S) if max(20_000, 4 * mdp.transitions.nnz) >= S * A * S else mdp.transitions
    compute_q = _build_backup(mdp, P, gamma, is_deterministic)
    can_solve = 1 - gamma >= 1 / SHORT_HORIZON
    # Extra backups after a policy change save row selections, whose fixed cost dominates on a small model.
    backup_count = 4 if mdp.transitions.nnz <= 30_000 else 2
    use_solver = is_solved = False
    v, q, pairs = np.zeros(S), mdp.R.T.copy(), np.full(S, -1)
    for iteration in range(MAX_ITERATIONS):
        greedy_values = q.max(axis=0)
        residual, v = greedy_values - v, greedy_values
        low, high = residual.min(), residual.max()
        # MacQueen's bounds: v* - v lies between gamma / (1 - gamma) times low and high.
        shift = gamma / (1 - gamma) * (low + high) / 2
        max_value = max(v.max() + shift, -v.min() - shift)
        if not max_value < 1e300:
            return None, mdp.R.argmax(axis=1)
        if high - low <= (tolerance := TOLERANCE * max_value):
            rounding = TOLERANCE / 10 * max(max_value, abs(v).max())
            return _certify_values(mdp, gamma, v + shift, q, high - low + rounding)
        if iteration == 0 or is_deterministic:  # value iteration, while the greedy policy changes quickly
            v, q = _iterate_values(compute_q, v, 4)
            continue
        previous_pairs, pairs = pairs, np.arange(0, S * A, A) + select_first_action(q >= v - tolerance / 10)
        if has_changed := (pairs != previous_pairs).any():
            # Value updates cross a grid in about sqrt(S) / 2 iterations. Later changes may be oscillation.
            use_solver = can_solve and (_is_narrow_band(mdp, gamma) or iteration > 17 + math.isqrt(S) // 2)
            r_pi, is_solved = mdp.R.take(pairs), False
        if not use_solver and has_changed:
            Q = P[pairs]
            Q *= gamma
            v, _ = _run_partial_evaluation(Q, r_pi, v, max(tolerance, (high - low) / 20), 6, 6)
        elif not use_solver:
            min_checks = math.isqrt(S) // SWEEPS_PER_CHECK  # a fraction of the cost of a solve on a grid
            v, use_solver = _run_partial_evaluation(Q, r_pi, v, tolerance, min_checks, min_checks + 40)
        elif can_solve and not is_solved:
            v, is_solved = ResolventSolver(P[pairs], gamma).estimate(r_pi), True
        else:
            break
        v, q = _iterate_values(compute_q, v, backup_count if has_changed else 1)
    return None, q.argmax(axis=0)


def select_first_action(is_candidate: Mask) -> Indices:
    """``is_candidate[A, S].argmax(axis=0)``, which NumPy is slow to compute on a short axis."""
    A = len(is_candidate)
    ranks = np.arange(A, 0, -1, dtype=np.min_scalar_type(A))[:, None]
    return A - (is_candidate * ranks).max(axis=0).astype(np.intp)


def _build_backup(mdp: MDP, P: Chains, gamma: float, is_deterministic: bool) -> Callable[[Array], Array]:
    """Return ``v -> r + gamma P v``. It gives ``q[A, S]``, the layout in which the maximum is fastest."""
    (S, A), rewards, transitions = mdp.R.shape, mdp.R.T.copy(), mdp.transitions
    if not is_deterministic:
        return lambda v: np.add((P @ (gamma * v)).reshape(S, A).T, rewards, order="C")
    successors = np.arange(S).repeat(A)  # a terminal state is its own successor
    successors[np.diff(transitions.indptr) > 0] = transitions.indices
    successor_table = successors.reshape(S, A).T.copy()
    return lambda v: (gamma * v).take(successor_table) + rewards


def _iterate_values(compute_q: Callable[[Array], Array], v: Array, backup_count: int) -> tuple[Array, Array]:
    """Run value iteration, and return the input and the output of the last backup."""
    for _ in range(backup_count - 1):
        v = compute_q(v).max(axis=0)
    return v, compute_q(v)


def _is_narrow_band(mdp: MDP, gamma: float) -> bool:
    """Whether a banded solve is likely to be faster than sweeps, judged by the middle state's successors."""
    P, (S, A) = mdp.transitions, mdp.R.shape
    successors = P.indices[P.indptr[S // 2 * A] : P.indptr[(S // 2 + 1) * A]]
    return abs(successors - S // 2).max(initial=0) <= min(32, 0.4 / (1 - gamma))


def _run_partial_evaluation(
    Q: Chains, r: Array, v: Array, tolerance: float, min_checks: int, max_checks: int
) -> tuple[Array, bool]:
    """Iterate ``v <- r + Q v`` until the residual's span is below ``tolerance``. Also return a failure flag.

    After ``min_checks``, it continues only at a rate that would converge within ``max_checks``.
    """
    span, previous_residual = np.inf, None
    for check in range(1, max_checks + 1):
        initial_v = v
        for _ in range(SWEEPS_PER_CHECK):
            previous_v, v = v, Q @ v
            v += r
        residual = v - previous_v
        previous_span, span = span, residual.max() - residual.min()
        if span <= tolerance:
            return v, False
        rate = min(1.0, span / previous_span)
        if previous_residual is None or rate < 0.6:
            previous_residual = residual
        else:  # a secant step that minimises the variance of the residual
            decrease, previous_residual = (previous_residual - residual) / span, None
            decrease -= decrease.mean()
            v = v + (residual @ decrease) / span / (decrease @ decrease + 1e-12) * (v - initial_v)
        if check >= min_checks and span * rate ** (max_checks - check) > tolerance:
            break
    return v, True


def _certify_values(
    mdp: MDP, gamma: float, v: Array, q: Array, residual: float
) -> tuple[Array | None, Indices]:
    """Return ``v`` if its error bound is below 1e-6 of every value and action gap, and otherwise ``None``.

    Actions within the error bound of the greedy value are tied, and the first of them is returned.
    """
    greedy_values, states = q.max(axis=0), np.arange(len(v))
    actions = select_first_action(q >= greedy_values - residual / (1 - gamma))
    min_scale = 1e6 * (residual + (greedy_values - q[actions, states]).max()) / (1 - gamma)
    v, reward = np.where(mdp.is_terminal, 0, v), mdp.R[states, actions]
    # |r - (1 - gamma) v| is a lower bound on the scales of both the value and the advantage.
    is_uncertain = abs(reward - (1 - gamma) * v) < min_scale
    is_small = is_uncertain & (abs(v) + abs(reward) < min_scale)
    if (is_small & ~mdp.is_terminal).any():  # a value is exactly 0 in a closed set of states with no rewards
        can_exit = chain.compute_next_values(mdp, (~is_small).astype(float))[is_small].any()
        if can_exit or mdp.R[is_small][mdp.available[is_small]].any():
            return None, q.argmax(axis=0)
        v[is_small] = 0
    uncertain_q = q[:, is_uncertain & ~is_small]
    gaps = uncertain_q.max(axis=0) - uncertain_q.min(axis=0, where=uncertain_q > -np.inf, initial=np.inf)
    return (v, actions) if (gaps >= min_scale).all() else (None, q.argmax(axis=0))
