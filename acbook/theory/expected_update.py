"""The exact long-run mean of the batched GAE and V-trace estimators.

A sample's advantage is a sum of later TD errors, cut off at the end of its episode and of its batch. So its
mean is a sum over lags ``k``, each weighted by the frequency of samples that have ``k`` successors left.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csgraph

from acbook import limits
from acbook._numerics.resolvent import ResolventSolver
from acbook._numerics.unichain import UnichainSolver, find_recurrent_classes
from acbook.exact import chain
from acbook.models.mdp import MDP, require_mdp
from acbook.models.policy import validate_policy_table
from acbook.models.softmax import compute_logit_gradient
from acbook.models.validation import (
    Array,
    Mask,
    raise_on_invalid_entry,
    require_memory,
    validate_integer,
    validate_number,
    validate_threshold,
)


class ExpectedUpdate(NamedTuple):
    """What :func:`compute_expected_update` returns. Both are ascent directions, for one sample."""

    #: The mean of ``batch.compute_logit_gradient(advantages, probabilities)``, ``[..., S, A]``.
    logit_gradient: Array
    #: The mean of ``batch.compute_value_gradient(targets - values)``, ``[..., S]``.
    value_gradient: Array


def compute_expected_update(
    mdp: MDP,
    probabilities: ArrayLike,
    values: ArrayLike,
    *,
    steps: int,
    time_limit: int | None = None,
    gae_lambda: float = 1.0,
    behaviour: ArrayLike | None = None,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
) -> ExpectedUpdate:
    """Return the mean gradients over all the batches of a ``RolloutCollector``, for fixed tables.

    The advantages are those of :func:`compute_gae`, or given ``behaviour`` those of :func:`compute_vtrace`.
    The number of environments does not affect the mean. Leading axes of the three tables broadcast.

    :param probabilities: the policy, ``[..., S, A]``.
    :param values: the critic, ``[..., S]``.
    :param steps: the length of a batch.
    :param behaviour: the policy that collects, ``[..., S, A]``; by default ``probabilities``.
    """
    gamma = require_mdp(mdp).gamma
    if gamma is None:
        raise ValueError("compute_expected_update needs a discount; pass mdp.replace(gamma=...).")
    steps = validate_integer("steps", steps, 1, limits.MAX_RETURN_STEPS)
    if time_limit is not None:
        time_limit = validate_integer("time_limit", time_limit, 1, limits.MAX_RETURN_STEPS)
    decay = gamma * validate_number("gae_lambda", gae_lambda, 1)
    pi = validate_policy_table("probabilities", mdp, probabilities)
    mu = pi if behaviour is None else validate_policy_table("behaviour", mdp, behaviour)
    rho_bar, c_bar = validate_threshold("rho_bar", rho_bar), validate_threshold("c_bar", c_bar)
    if behaviour is None and (rho_bar, c_bar) != (1, 1):
        raise ValueError("rho_bar and c_bar belong to V-trace; pass the collecting policy as behaviour.")
    v = mdp.per_state("values", values, axis=-1)
    raise_on_invalid_entry("values", v, ~np.isfinite(v) & (v.ndim == 1), "every entry must be finite")
    if v.shape[-1:] != (mdp.n_states,):
        raise ValueError(f"values must have shape (..., {mdp.n_states}); got {np.shape(values)}.")
    v = np.where(mdp.is_terminal, 0, v)

    def compute_gradients(pi: Array, mu: Array, v: Array) -> tuple[Array, Array]:
        # mu * min(threshold, pi / mu), which is 0 for an action that is never sampled.
        rho_mu, c_mu = (np.where(mu > 0, np.minimum(x * (mu + (mu == 0)), pi), 0) for x in (rho_bar, c_bar))
        term = _compute_td_errors(mdp, gamma, v)
        advantage, value_gradient = np.zeros_like(pi), np.zeros_like(v)
        for lag, frequency in enumerate(_iterate_lag_frequencies(mdp, mu, steps, time_limit)):
            correction = ((c_mu if lag else rho_mu) * term).sum(axis=1)
            advantage += frequency[:, None] * term
            value_gradient += frequency * correction
            term = decay * chain.compute_next_values(mdp, correction)
        return compute_logit_gradient(pi, rho_mu * advantage), value_gradient

    signature = "(s,a),(s,a),(s)->(s,a),(s)"
    return ExpectedUpdate(*np.vectorize(compute_gradients, signature=signature)(pi, mu, v))


def _compute_td_errors(mdp: MDP, gamma: float, v: Array) -> Array:
    """Return ``E(delta | s, a)``, from differences of values, so that large values lose no digits."""
    transitions = mdp.transitions.tocoo()
    differences = transitions.data * (v[transitions.col] - v[transitions.row // mdp.n_actions])
    drift = np.bincount(transitions.row, differences, mdp.R.size).reshape(mdp.R.shape)
    return np.where(mdp.available, mdp.R, 0) + gamma * drift - (1 - gamma) * v[:, None]


def _iterate_lag_frequencies(mdp: MDP, mu: Array, steps: int, time_limit: int | None) -> Iterator[Array]:
    """Yield for each lag ``k`` the frequency ``[S]`` of samples that no batch end or time limit cuts sooner.

    Row ``j`` of ``occupancy`` holds samples whose position in the batch is uniform on the numbers that are
    congruent to ``j`` modulo ``period``.
    """
    P = sparse.csr_array(chain.build_policy_chain(mdp, mu))
    if time_limit is None:
        occupancy = _compute_occupancy_by_phase(mdp, P, steps)
        period = len(occupancy)
    else:
        occupancy = _compute_occupancy_by_episode_step(mdp, P, time_limit)
        period = math.gcd(steps, *_find_episode_lengths(mdp, P, time_limit))
    # Row j becomes the sum of the rows up to j that are congruent to it.
    occupancy = np.pad(occupancy, ((0, -len(occupancy) % period), (0, 0)))
    cumulative = occupancy.reshape(-1, period, mdp.n_states).cumsum(axis=0).reshape(occupancy.shape)
    for lag in range(min(steps, time_limit or steps)):
        end = time_limit - lag if time_limit else period
        rows = np.arange(max(end - period, 0), end)
        position_counts = (steps - 1 - lag - rows % period) // period + 1
        yield position_counts * (period / steps) @ cumulative[rows]


def _compute_occupancy_by_episode_step(mdp: MDP, P: sparse.csr_array, time_limit: int) -> Array:
    """Return the long-run frequency of each episode step and state, ``[time_limit, S]``."""
    require_memory(f"time_limit={time_limit:,} on {mdp.n_states:,} states", 16 * time_limit * mdp.n_states)
    occupancy, transposed = np.tile(mdp.start, (time_limit, 1)), P.T.tocsr()
    for t in range(1, time_limit):
        occupancy[t] = transposed @ occupancy[t - 1] * ~mdp.is_terminal
    return occupancy / occupancy.sum()


def _find_episode_lengths(mdp: MDP, P: sparse.csr_array, time_limit: int) -> Iterator[int]:
    """Yield each length that has a positive probability, however small."""
    reached, predecessors = mdp.start > 0, (P.T > 0).tocsr()
    for length in range(1, time_limit + 1):
        reached = predecessors @ reached
        if (reached & (mdp.is_terminal | (length == time_limit))).any():
            yield length


def _compute_occupancy_by_phase(mdp: MDP, P: sparse.csr_array, steps: int) -> Array:
    """Return the long-run frequency of each phase and state, ``[period, S]``, with no time limit.

    The phase is the time modulo ``period``, the part of ``steps`` that the chain's own periods share.
    """
    P, is_step = sparse.csr_array(chain.build_sparse_reset_chain(mdp, P)), ~mdp.is_terminal
    period = math.lcm(
        *(_find_period(P[states][:, states], is_step[states], steps) for states in find_recurrent_classes(P))
    )
    require_memory(f"A chain of period {period:,} on {mdp.n_states:,} states", 64 * period * P.nnz)
    # A move out of a terminal state is a reset, which takes no time.
    identity = sparse.eye_array(period, format="csr")
    next_phase = identity[np.roll(np.arange(period), -1)]
    phased = sparse.kron(next_phase, P * is_step[:, None]) + sparse.kron(identity, P * ~is_step[:, None])
    phased = sparse.csr_array(phased)
    phased.eliminate_zeros()

    classes, is_step = find_recurrent_classes(phased), np.tile(is_step, period)
    is_transient = ~np.isin(np.arange(len(is_step)), np.concatenate(classes))
    until_absorbed = sparse.csr_array(phased * is_transient[:, None])
    until_absorbed.eliminate_zeros()
    start = np.append(mdp.start, np.zeros(len(is_step) - mdp.n_states))
    visits = ResolventSolver(until_absorbed, 1).solve(start, transpose=True)
    occupancy = np.zeros(len(is_step))
    for states in classes:
        stationary = UnichainSolver(phased[states][:, states], is_step[states]).stationary[0]
        occupancy[states] = visits[states].sum() * stationary
    return occupancy.reshape(period, mdp.n_states)


def _find_period(P: sparse.csr_array, is_step: Mask, steps: int) -> int:
    """Return the greatest common divisor of ``steps`` and the durations of an irreducible chain's cycles."""
    durations = sparse.coo_array((P > 0) * np.where(is_step, 1, steps)[:, None])
    times = csgraph.dijkstra(durations.tocsr(), indices=0).astype(np.int64)
    return int(np.gcd.reduce(times[durations.row] + durations.data - times[durations.col], initial=steps))
