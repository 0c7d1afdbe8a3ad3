"""Advantages to six digits, also where ``q - v`` cancels because the values are much larger than the rewards.

Potential-based shaping, which adds ``gamma u(s') - u(s)`` to the rewards, changes no advantage. With the
computed values as the potential u, the values of the shaped rewards are only the error of that computation.
This is one step of iterative refinement.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from acbook._numerics.extended_precision import MAX_MAGNITUDE, use_precision
from acbook._numerics.resolvent import LONG_HORIZON, SHORT_HORIZON, ResolventSolver
from acbook._numerics.unichain import UnichainSolver
from acbook.exact import chain
from acbook.models.mdp import MDP
from acbook.models.validation import Array, NoAnswer, make_read_only

RELATIVE_ERROR = 1e-13  # of a refined advantage, relative to the sum of the absolute values of its terms


class AdvantageEstimate(NamedTuple):
    """Advantages ``[..., S, A]``, and a bound on the rounding error that broadcasts against them."""

    advantage: Array
    error: Array


class RewardProcess:
    """The rewards of ``mdp`` under the table ``pi[..., S, A]``, with a regulariser's ``bonus``, if any."""

    def __init__(self, mdp: MDP, pi: Array, bonus: Array | None) -> None:
        self.mdp, self.pi = mdp, pi
        self.bonus = 0.0 if bonus is None else bonus
        self.rewards = np.where(mdp.available, mdp.R, 0)
        self.mean_reward = np.einsum("...sa,sa->...s", pi, self.rewards)
        if bonus is not None:
            mean_bonus = self.average_over_actions(bonus)
            if not (abs(mean_bonus) < MAX_MAGNITUDE).all():
                raise NoAnswer("entropy times log pi exceeds 1e300, too large for float64. Lower entropy.")
            self.mean_reward += mean_bonus

    def average_over_actions(self, table: Array) -> Array:
        """``sum_a pi(a|s) table[..., s, a]``, ignoring non-finite entries that have probability 0."""
        mean = np.einsum("...a,...a->...", self.pi, table)
        if np.isnan(mean).any():
            mean = np.einsum("...a,...a->...", self.pi, np.where(self.pi > 0, table, 0))
        return mean

    def subtract_gain(self, table: Array, stationary: Array) -> Array:
        """``table`` less the gain of ``table + bonus``, and 0 at terminal states."""
        gain = np.vecdot(stationary, self.average_over_actions(table + self.bonus))
        return (table - gain[..., None, None]) * ~self.mdp.is_terminal[:, None]

    def centre_rewards(self, gain: Array, stationary: Array) -> Array:
        """``r - gain``. The second subtraction removes the rounding error of a large gain."""
        return self.subtract_gain(self.rewards - gain[..., None, None], stationary)

    def estimate_advantage(self, q: Array, v: Array, horizon: float) -> AdvantageEstimate:
        """``q + bonus - v``, with the error bound that the Bellman residual gives."""
        advantage = np.subtract(q, v[..., None], order="C")
        advantage += self.bonus
        residual = abs(self.average_over_actions(advantage)).max(initial=0) + 1e-15 * abs(v).max(initial=0)
        return AdvantageEstimate(advantage, np.array(2 * float(horizon) * float(residual) if residual else 0))

    def certify_advantage(
        self, estimate: AdvantageEstimate, reward_rate: Array, refine: Callable[[], AdvantageEstimate]
    ) -> Array:
        """Return the estimate if its error is below 1e-6 of one step's terms, and otherwise ``refine()``.

        ``reward_rate[..., S]`` is ``(1 - gamma) v``, or the gain.
        """
        advantage, error = estimate
        is_dominant = self.pi > 0.5
        pairs = np.flatnonzero(~((1e-6 * abs(advantage) >= error) | is_dominant))
        states = pairs // self.mdp.n_actions
        terms = self.rewards.take(pairs % self.rewards.size), self.mean_reward.take(states)
        if not np.all(1e-6 * abs(terms - reward_rate.take(states)).sum(axis=0) >= error):
            advantage, error = refine()
            if (np.isfinite(advantage) & (error > RELATIVE_ERROR * 1e290)).any():
                raise NoAnswer("An advantage is too large for float64. Use a less deterministic policy.")
        # Advantages have mean 0, which determines that of a nearly certain action without cancellation.
        pairs = np.flatnonzero(is_dominant)
        advantage.put(pairs, 0)
        others = self.average_over_actions(advantage).take(pairs // self.mdp.n_actions)
        advantage.put(pairs, 0 - others / self.pi.take(pairs))
        return make_read_only(advantage)

    def refine_discounted_advantages(
        self, solver: ResolventSolver, get_v: Callable[[], Array]
    ) -> AdvantageEstimate:
        """Refined discounted advantages. They are NaN in, and leading to, a state whose row of pi is 0."""
        gamma = self.mdp.discount()
        reward_rate = (1 - gamma) * get_v() if gamma < 1 else np.zeros_like(self.mean_reward)
        if (
            gamma < 1
        ):  # the potential is exactly reward_rate / (1 - gamma), so a reward offset cancels exactly
            shaping, scale = gamma / (1 - gamma) * self._compute_increments(reward_rate)
        else:
            shaping, scale = self._compute_increments(self._get_potential(solver, get_v))
        centred = self.rewards - reward_rate[..., None]
        shaped = centred + self.bonus + shaping
        v_error = solver.solve_extended_precision(self.average_over_actions(shaped))
        correction, correction_scale = self._compute_increments(v_error, solver)
        advantage = shaped + gamma * correction
        scale += abs(centred) + np.abs(self.bonus) + correction_scale
        if gamma < 1:
            advantage -= (1 - gamma) * v_error.astype(np.float64)[..., None]
            scale += _compute_rate_scale(solver, gamma, self.average_over_actions(scale))[..., None]
        elif (has_no_value := ~self.pi.any(axis=-1)).any():
            leads_to_no_value = chain.compute_next_values(self.mdp, has_no_value.astype(float)) > 0
            advantage[has_no_value[..., None] | leads_to_no_value] = np.nan
        return AdvantageEstimate(np.where(self.mdp.available, advantage, -np.inf), RELATIVE_ERROR * scale)

    def refine_average_advantages(
        self, solver: UnichainSolver, get_h: Callable[[], Array], centred: Array
    ) -> AdvantageEstimate:
        """Refined average-reward advantages, given the rewards less the gain as ``centred``."""
        stationary = solver.stationary.reshape(self.mean_reward.shape)
        shaping, scale = self._compute_increments(self._get_potential(solver.resolvent, get_h))
        shaped = self.subtract_gain(centred + shaping, stationary) + self.bonus
        mean_shaped = self.average_over_actions(shaped).reshape(1, -1, self.mdp.n_states)
        h_error = solver.solve_extended_precision(mean_shaped)
        correction, correction_scale = self._compute_increments(h_error, solver.resolvent)
        scale += abs(centred) + np.abs(self.bonus) + correction_scale
        scale += np.vecdot(stationary, self.average_over_actions(abs(centred)))[..., None, None]
        advantage = np.where(self.mdp.available, shaped + correction, -np.inf)
        return AdvantageEstimate(advantage, RELATIVE_ERROR * scale)

    def _get_potential(self, solver: ResolventSolver, get_values: Callable[[], Array]) -> Array:
        """The values, or 0 for a chain solved in decimals, which needs no shaping and may overflow."""
        is_decimal = solver.is_ill_conditioned.reshape(*self.pi.shape[:-2], 1)
        return np.where(is_decimal, 0, np.zeros_like(self.mean_reward) if is_decimal.all() else get_values())

    def _compute_increments(self, x: np.ndarray, solver: ResolventSolver | None = None) -> Array:
        """``E[x(s') - x(s)]`` and ``E|x(s') - x(s)|``, as ``[2, ..., S, A]``, without forming ``P x - x``.

        If ``x`` is a solution of ``solver``, the second includes its error. Decimal differences that would
        overflow float64 are scaled down by one factor a state, which preserves the order of its actions.
        """
        P, (S, A) = self.mdp.transitions, self.mdp.R.shape
        x = x.reshape(-1, S)
        is_inexact = False if solver is None else ~solver.is_ill_conditioned[:, None]
        uncertainty = 10 * abs(np.where(is_inexact, x, 0).astype(np.float64))
        sources = np.repeat(np.arange(S), np.diff(P.indptr[::A]))
        expectation = sparse.csr_array((P.data, np.arange(P.nnz), P.indptr), (S * A, P.nnz))
        increments = np.empty((2, len(x), S * A))
        for chunk in np.array_split(np.arange(len(x)), 1 + len(x) * P.nnz // 10**7):
            with use_precision(20):
                exact = x[chunk].take(P.indices, axis=1) - x[chunk].take(sources, axis=1)
                change = exact.astype(np.float64, copy=False)
                for row, state in {(n, sources[k]) for n, k in np.argwhere(abs(change) > 1e300)}:
                    entries = row, slice(P.indptr[state * A], P.indptr[(state + 1) * A])
                    change[entries] = 1e300 * (exact[entries] / abs(exact[entries]).max()).astype(np.float64)
            magnitude = abs(change) + uncertainty[chunk].take(sources, axis=1) * (sources != P.indices)
            increments[:, chunk] = (expectation @ change.T).T, (expectation @ magnitude.T).T
        return increments.reshape(2, *self.pi.shape)


def _compute_rate_scale(solver: ResolventSolver, gamma: float, step_scale: Array) -> Array:
    """The scale of the rounding error of ``(1 - gamma) v``, given that of one step from each state.

    At a long horizon it is a discounted mean, so that one large transient step does not dominate it.
    """
    scale = np.minimum((1 - gamma) * solver.horizon, 1).reshape(*step_scale.shape[:-1], 1) * step_scale
    if solver.max_horizon <= SHORT_HORIZON:
        return scale
    solve = solver.solve_extended_precision if solver.max_horizon > LONG_HORIZON else solver.estimate
    return np.fmin(scale, abs(solve((1 - gamma) * step_scale).astype(np.float64)))
