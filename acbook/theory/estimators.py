"""Exact means and covariances of the estimators of the policy gradient."""

from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from acbook import limits
from acbook._numerics.least_squares import EPS
from acbook.models import MDP, Softmax
from acbook.models.choices import Sampling
from acbook.models.validation import (
    Array,
    NoAnswer,
    require_memory,
    validate_integer,
    validate_number,
    validate_option,
)
from acbook.theory.divergence import fill_with_nan, mask_diverged_runs
from acbook.theory.td_solver import TDSolver, build_td_solver


class Estimator:
    """The moments of ``psi(S, A) Y``, where ``Y = sum_{k < n} decay^k delta_k`` and actions are on policy.

    Build one with :func:`estimator`. Fields are computed on first use, with the batch axes of theta first.
    """

    _diverged = np.zeros((), dtype=bool)  # set by mask_diverged_runs

    def __init__(
        self, model: TDSolver, delta: Array, decay: float, n: int | None, offset: Array | None
    ) -> None:
        """Given ``offset[..., S]``, ``delta`` holds the true values' TD errors, and ``Y`` adds the offset."""
        self._model, self._delta, self._decay, self._n, self._offset = model, delta, decay, n, offset
        self._transitions = model.structure.transitions
        self._average_over_outcomes = model.structure.average_over_outcomes
        self._possible_pairs = model.mdp.available & model.structure.reachable[:, None]

    def _back_up_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """The mean and variance of ``delta + decay Y'`` given (s, a), from those of ``Y'`` given s'."""
        state, action, next_state, *_ = self._transitions
        outcome = self._delta + self._decay * mean[..., next_state]
        pair_mean = self._average_over_outcomes(outcome)
        deviation = outcome - pair_mean[..., state, action]
        return pair_mean, self._average_over_outcomes(
            deviation**2 + self._decay**2 * variance[..., next_state]
        )

    def _marginalise_actions(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """The mean and variance given s, from those given (s, a)."""
        state_mean = self._model.average_over_actions(mean)
        return state_mean, self._model.average_over_actions(variance + (mean - state_mean[..., None]) ** 2)

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        """The mean and variance of ``Y`` given (s, a), without the offset."""
        model, average_over_outcomes = self._model, self._average_over_outcomes
        mean = variance = np.zeros(model.pi.shape[:-1])
        if self._n is not None:
            for _ in range(self._n - 1):
                mean, variance = self._marginalise_actions(*self._back_up_moments(mean, variance))
        elif self._decay:
            if self._offset is None:
                mean_error = model.average_over_actions(average_over_outcomes(self._delta))
                mean = model.apply_resolvent(model.pi, self._decay, mean_error)
                model.require_accuracy(EPS * abs(mean)[..., None], average_over_outcomes(abs(self._delta)))
            step_variance = self._marginalise_actions(*self._back_up_moments(mean, variance))[1]
            variance = model.apply_resolvent(model.pi, self._decay**2, step_variance)
        mean, variance = self._back_up_moments(mean, variance)
        ones = np.ones(1 if self._offset is None else self._offset.shape)  # broadcasts to a batch of w
        mask = fill_with_nan(ones[..., None] * self._possible_pairs, self._diverged, 2)
        return mean * mask, variance * mask

    @property
    def conditional_mean(self) -> Array:
        """``E[Y | s, a]``, as ``[S, A]``; 0 at pairs that cannot occur."""
        offset = 0 if self._offset is None else self._offset[..., None] * self._possible_pairs
        return self._moments[0] + offset

    @property
    def conditional_variance(self) -> Array:
        """``Var[Y | s, a]``, as ``[S, A]``."""
        return self._moments[1]

    @cached_property
    def _second_moment(self) -> Array:
        return self.conditional_variance + self.conditional_mean**2

    @cached_property
    def mean(self) -> Array:
        """``E[psi Y]``, as ``[K]``."""
        return self._model.compute_score_product(self._moments[0])

    @cached_property
    def bias(self) -> Array:
        """``E[psi Y] - E[psi A_pi]``, as ``[K]``."""
        return self._model.compute_score_product(self._moments[0] - self._model.advantage.mean)

    @cached_property
    def variance(self) -> Array:
        """The trace of :attr:`covariance`, computed without the matrix."""
        terms = self._model.pair_weights * self._model.psi_squared * self._second_moment
        return np.maximum(terms.sum(axis=(-2, -1)) - np.vecdot(self.mean, self.mean), 0)

    @cached_property
    def covariance(self) -> Array:
        """The covariance ``[K, K]`` of one sample of ``psi Y``."""
        second_moment = self._model.sum_score_outer_products(self._model.pair_weights * self._second_moment)
        return second_moment - self.mean[..., None] * self.mean[..., None, :]

    @cached_property
    def episode_mean(self) -> Array:
        """The mean ``[K]`` of ``T = sum_t gamma^t psi_t Y_t`` over one episode."""
        model = self._model
        if (unreachable := (model.mdp.start > 0) & ~model.structure.reachable).any():
            state = model.mdp.state_names[unreachable.argmax()]
            raise NoAnswer(f"An episode can start in state {state!r}, which is unreachable from sampling.")
        weights = model.compute_occupancy(model.pi)[..., None] * model.pi
        return model.structure.policy.weighted_score(model.pi, weights * self._moments[0])

    @cached_property
    def episode_covariance(self) -> Array:
        """The covariance ``[K, K]`` of ``T``, from the recursions ``Y = delta + decay Y'`` and
        ``T = psi Y + gamma T'``. It takes one theta, and no finite ``n``."""
        model, gamma, next_state = self._model, self._model.gamma, self._transitions.next
        if self._n is not None or self._second_moment.ndim > 2:
            raise ValueError("episode_covariance takes one theta and one w, and no finite n.")
        psi = np.moveaxis(model.psi, -1, 0)
        require_memory("The covariance of an episode's sum", 24 * len(psi) * len(next_state))
        delta = self._delta
        if self._offset is not None:
            delta = delta + self._offset[self._transitions.state] - self._decay * self._offset[next_state]
        mean_T = model.apply_resolvent(model.pi, gamma, model.average_over_actions(psi * self._moments[0]))
        cross = self._average_over_outcomes(delta * mean_T[:, next_state])
        step_YT = model.average_over_actions(psi * self._second_moment + gamma * cross)
        mean_YT = model.apply_resolvent(model.pi, gamma * self._decay, step_YT)
        cross += self._decay * self._average_over_outcomes(mean_YT[:, next_state])  # E[Y T' | s, a]
        weights = model.apply_resolvent(model.pi, gamma**2, model.mdp.start, True)[:, None] * model.pi
        mixed = gamma * np.tensordot(weights * psi, cross, ((1, 2), (1, 2)))
        second_moment = model.sum_score_outer_products(weights * self._second_moment) + mixed + mixed.T
        return second_moment - np.outer(self.episode_mean, self.episode_mean)


@mask_diverged_runs
def estimator(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    kind: Literal["return", "baseline", "td", "advantage", "n-step", "gae"],
    critic: ArrayLike | None = None,
    w: ArrayLike | None = None,
    *,
    n: int | None = None,
    actor_trace: float | None = None,
    critic_trace: float = 0,
    sampling: Sampling = None,
) -> Estimator:
    """The exact moments of ``psi Y``, on policy, with ``v = Phi w`` and ``Y`` chosen by ``kind``.

    ``"return"`` is ``G`` and ``"advantage"`` is ``A_pi(S, A)``; neither uses the critic. ``"baseline"`` is
    ``G - v(S)``, ``"td"`` is ``delta``, and ``"n-step"`` is the ``n``-step return minus ``v(S)``. ``"gae"``
    is ``sum_k (gamma lambda)^k delta_k``, with ``actor_trace`` for lambda, and only ``n`` terms if given.
    """
    validate_option("kind", kind, "return", "baseline", "td", "advantage", "n-step", "gae")
    if (actor_trace is None) == (kind == "gae"):
        raise ValueError(f"actor_trace must be given if and only if kind='gae'; got kind={kind!r}.")
    if kind != "gae" and (n is None) == (kind == "n-step"):
        raise ValueError(f"n is required for kind='n-step' and allowed for 'gae'; got {n=}, {kind=}.")
    n = None if n is None else validate_integer("n", n, 1, limits.MAX_RETURN_STEPS)
    model = build_td_solver(mdp, policy, theta, critic, sampling=sampling, critic_trace=critic_trace)
    model.structure.require_time_homogeneous("estimator")
    lam = validate_number("actor_trace", actor_trace, 1) if kind == "gae" else kind not in ("td", "advantage")
    transitions, offset = model.structure.transitions, None
    if kind == "advantage":
        delta = model.advantage.mean[..., transitions.state, transitions.action]
    elif kind == "return" or (lam == 1 and n is None):
        # G = v_pi(S) + sum_k gamma^k delta_k separates the noise of a large return from its mean.
        delta = model.advantage.delta
        offset = model.v - (0 if kind == "return" else model.compute_values(w))
    else:
        delta = model.compute_td_errors(w).delta
        offset = np.zeros_like(model.v) if lam and w is None and model.is_exact else None
    return Estimator(model, delta, model.gamma * lam, n, offset)


@mask_diverged_runs
def optimal_baseline(mdp: MDP, policy: Softmax, theta: ArrayLike) -> Array:
    """``E[|psi|^2 G | s] / E[|psi|^2 | s]``, which minimises the one-sample variance of ``psi (G - b(S))``.

    Where the score is 0 every baseline is optimal, and this one is ``v_pi``.
    """
    model = build_td_solver(mdp, policy, theta)
    numerator = model.average_over_actions(model.psi_squared * model.advantage.mean)
    denominator = model.average_over_actions(model.psi_squared)
    return model.v + numerator / np.where(denominator > 0, denominator, np.inf)
