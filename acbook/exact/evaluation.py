"""Exact values, occupancy measures and gradients of a policy, under discounting or average reward."""

from functools import cached_property, partial
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from acbook._numerics.resolvent import ResolventSolver
from acbook._numerics.unichain import UnichainSolver, map_graphs
from acbook.exact import chain
from acbook.exact.advantages import AdvantageEstimate, RewardProcess
from acbook.exact.regularisation import compute_log_probabilities, validate_regulariser
from acbook.models.graphs import find_nonterminating_states
from acbook.models.mdp import MDP, require_mdp
from acbook.models.policy import Softmax, require_model, validate_policy_table
from acbook.models.validation import (
    DIVERGENCE_THRESHOLD,
    Array,
    Mask,
    NoAnswer,
    make_read_only,
    to_float_array,
)


class _PolicyEvaluation:
    """The part common to both objectives. Every field has the batch axes of ``theta`` in front."""

    #: The action probabilities ``[S, A]``.
    policy: Array

    def __init__(self, mdp: MDP, pi: Array, softmax: Softmax | None) -> None:
        self._mdp, self.policy, self._softmax = mdp, make_read_only(pi), softmax

    @np.errstate(over="ignore", invalid="ignore")
    def _compute_gradient(self, weights: Array, advantage: Array) -> Array:
        """The policy gradient theorem: ``sum_s weights(s) sum_a pi(a|s) advantage(s, a) psi(s, a)``."""
        if self._softmax is None:
            raise AttributeError("A table of probabilities has no parameters, so it has no gradient.")
        pair_weights = weights[..., None] * self.policy
        terms = pair_weights * np.where(pair_weights > 0, advantage, 0)
        gradient = self._softmax.weighted_score(self.policy, terms)
        if not np.isfinite(gradient).all():
            raise NoAnswer("The gradient is too large for float64. Rescale the rewards or the features.")
        return gradient


class Evaluation(_PolicyEvaluation):
    """A policy's discounted values. Fields are computed on first use.

    The bonus is ``entropy * (log reference - log pi)``, with ``log reference = 0`` by default.

    At ``gamma = 1``, ``v``, ``q`` and ``advantage`` are NaN in an unreachable state from which the policy
    may never terminate. No other field depends on such a state.
    """

    def __init__(
        self, mdp: MDP, pi: Array, bonus: Array | None = None, softmax: Softmax | None = None
    ) -> None:
        super().__init__(mdp, pi, softmax)
        self._gamma = mdp.discount()
        P = chain.build_policy_chain(mdp, pi)
        self._nonterminating: Mask | None = None
        if self._gamma == 1:
            nonterminating = map_graphs(partial(find_nonterminating_states, mdp), P).reshape(pi.shape[:-1])
            if (is_start := nonterminating & (mdp.start > 0)).any():
                raise NoAnswer(
                    f"gamma = 1, but with positive probability the policy never terminates from start state "
                    f"{np.argwhere(is_start)[0, -1]}. Lower gamma, or use average reward."
                )
            if nonterminating.any():
                self._nonterminating = nonterminating
                pi = pi * ~nonterminating[..., None]
                P = chain.build_policy_chain(mdp, pi)
        self._process = RewardProcess(mdp, pi, bonus)
        self._solver = ResolventSolver(P, self._gamma)

    def __repr__(self) -> str:
        return f"<Evaluation: J={np.array2string(np.asarray(self.J), threshold=6)}>"

    @cached_property
    def v(self) -> Array:
        """``v = (I - gamma P_pi)^-1 r_pi``, as ``[S]``, where ``r_pi`` includes the mean bonus."""
        v = self._solver.solve(self._process.mean_reward) + 0.0  # converts -0.0 to 0.0
        return make_read_only(
            v if self._nonterminating is None else np.where(self._nonterminating, np.nan, v)
        )

    @cached_property
    def J(self) -> Array:
        """``J = start . v``, not normalised."""
        return np.where(self._mdp.start > 0, self.v, 0) @ self._mdp.start

    @cached_property
    def q(self) -> Array:
        """``q = r + gamma P v``, as ``[S, A]``; ``-inf`` where the action is unavailable."""
        return make_read_only(self._mdp.R + self._gamma * chain.compute_next_values(self._mdp, self.v))

    @cached_property
    def advantage(self) -> Array:
        """``q + bonus - v``, whose mean under the policy is 0."""
        reward_rate = (1 - self._gamma) * self.v
        return self._process.certify_advantage(self.estimate_advantage(), reward_rate, self.refine_advantage)

    @cached_property
    def visits(self) -> Array:
        """The unnormalised occupancy measure ``eta = start (I - gamma P_pi)^-1``; 0 at terminal states."""
        start = np.broadcast_to(self._mdp.start, self.policy.shape[:-1])
        return make_read_only(self._solver.solve(start, transpose=True).clip(0) * ~self._mdp.is_terminal)

    @cached_property
    def horizon(self) -> Array:
        """The effective horizon ``Z = sum(eta)``, which is ``1 / (1 - gamma)`` if no state is terminal."""
        return self.visits.sum(axis=-1)

    @cached_property
    def occupancy(self) -> Array:
        """The occupancy measure ``d = eta / Z``."""
        return self.visits / self.horizon[..., None]

    @cached_property
    def gradient(self) -> Array:
        """The gradient of J itself, ``Z E_d[psi advantage]``, as ``[K]``."""
        return self._compute_gradient(self.visits, self.advantage)

    def estimate_advantage(self) -> AdvantageEstimate:
        """:meta private:"""
        return self._process.estimate_advantage(self.q, self.v, self._solver.max_horizon)

    def refine_advantage(self) -> AdvantageEstimate:
        """:meta private:"""
        return self._process.refine_discounted_advantages(self._solver, lambda: np.nan_to_num(self.v))


class AverageEvaluation(_PolicyEvaluation):
    """A policy's long-run average reward. A terminated episode resets at once to ``mdp.start``."""

    #: The mean reward a step, including the bonus.
    gain: Array
    #: The stationary distribution ``[S]``; 0 at transient and terminal states.
    stationary: Array

    def __init__(
        self, mdp: MDP, pi: Array, bonus: Array | None = None, softmax: Softmax | None = None
    ) -> None:
        super().__init__(mdp, pi, softmax)
        P = chain.build_sparse_reset_chain(mdp, chain.build_policy_chain(mdp, pi))
        self._process = RewardProcess(mdp, pi, bonus)
        self._solver = UnichainSolver(P, holding_time=~mdp.is_terminal)
        self.stationary = make_read_only(self._solver.stationary.reshape(pi.shape[:-1]).clip(0))
        self.gain = np.vecdot(self.stationary, self._process.mean_reward)

    def __repr__(self) -> str:
        return f"<AverageEvaluation: gain={np.array2string(np.asarray(self.gain), threshold=6)}>"

    @cached_property
    def _centred_rewards(self) -> Array:
        return self._process.centre_rewards(self.gain, self.stationary)

    @cached_property
    def h(self) -> Array:
        """``h = r_pi - gain + P_pi h`` with ``stationary . h = 0``; ``start . h`` at terminal states."""
        mean_reward = self._process.average_over_actions(self._centred_rewards + self._process.bonus)
        return make_read_only(self._solver.solve(mean_reward))

    @cached_property
    def q(self) -> Array:
        """``q = r - gain + P h``, as ``[S, A]``; ``-inf`` where the action is unavailable."""
        q = self._centred_rewards + chain.compute_next_values(self._mdp, self.h)
        q = np.where(self._mdp.available, q, -np.inf)
        return make_read_only(np.where(self._mdp.is_terminal[:, None], self.h[..., None], q))

    @cached_property
    def advantage(self) -> Array:
        """``q + bonus - h``, whose mean under the policy is 0."""
        reward_rate = np.broadcast_to(self.gain[..., None], self.h.shape)
        return self._process.certify_advantage(self.estimate_advantage(), reward_rate, self.refine_advantage)

    @cached_property
    def gradient(self) -> Array:
        """The gradient of the gain, ``E_nu[psi advantage]``, as ``[K]``."""
        return self._compute_gradient(self.stationary, self.advantage)

    def estimate_advantage(self) -> AdvantageEstimate:
        """:meta private:"""
        return self._process.estimate_advantage(self.q, self.h, self._solver.resolvent.max_horizon)

    def refine_advantage(self) -> AdvantageEstimate:
        """:meta private:"""
        return self._process.refine_average_advantages(self._solver, lambda: self.h, self._centred_rewards)


def evaluate(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    *,
    entropy: float | None = None,
    reference: ArrayLike | None = None,
) -> Evaluation:
    """The discounted values of ``policy`` at ``theta[..., K]``, and the gradient of J.

    With ``entropy=tau``, each step also earns ``tau`` times the entropy of ``pi(.|s)``. With
    ``reference[S, A]`` as well, it instead pays ``tau KL(pi(.|s) || reference[s])``. In a batch, every
    field is NaN for a ``theta`` that has diverged.
    """
    evaluation = _evaluate_softmax(Evaluation, mdp, policy, theta, entropy, reference)
    _ = evaluation.v  # so that this call raises any NoAnswer
    return evaluation


def evaluate_average(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    *,
    entropy: float | None = None,
    reference: ArrayLike | None = None,
) -> AverageEvaluation:
    """:func:`evaluate` for average reward. ``gamma`` is ignored. The chain must be unichain."""
    return _evaluate_softmax(AverageEvaluation, mdp, policy, theta, entropy, reference)


def evaluate_table(
    mdp: MDP, pi: ArrayLike, *, entropy: float | None = None, reference: ArrayLike | None = None
) -> Evaluation:
    """:func:`evaluate` for probabilities ``pi[..., S, A]``, such as ``np.eye(A)[actions]``."""
    evaluation = Evaluation(mdp, *_validate_table(mdp, pi, entropy, reference))
    _ = evaluation.v
    return evaluation


def evaluate_average_table(
    mdp: MDP, pi: ArrayLike, *, entropy: float | None = None, reference: ArrayLike | None = None
) -> AverageEvaluation:
    """:func:`evaluate_average` for probabilities ``pi[..., S, A]``."""
    return AverageEvaluation(mdp, *_validate_table(mdp, pi, entropy, reference))


def _validate_table(
    mdp: MDP, pi: ArrayLike, entropy: float | None, reference: ArrayLike | None
) -> tuple[Array, Array | None]:
    pi = validate_policy_table("pi", require_mdp(mdp), pi)
    regulariser = validate_regulariser(mdp, entropy, reference)
    return pi, regulariser.compute_bonus(mdp, compute_log_probabilities(pi)) if regulariser.tau else None


def _evaluate_softmax[Result: (Evaluation, AverageEvaluation)](
    result_type: type[Result],
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    entropy: float | None,
    reference: ArrayLike | None,
) -> Result:
    require_model(mdp, policy)
    theta = to_float_array("theta", theta)
    if theta.ndim > 1 and not (is_bounded := (abs(theta) < DIVERGENCE_THRESHOLD).all(axis=-1)).all():
        evaluation = _evaluate_softmax(result_type, mdp, policy, theta[is_bounded], entropy, reference)
        return cast(Result, _MaskedBatch(evaluation, is_bounded))
    regulariser = validate_regulariser(mdp, entropy, reference)
    bonus = regulariser.compute_bonus(mdp, policy.log_probabilities(theta, mdp)) if regulariser.tau else None
    return result_type(mdp, policy.probabilities(theta, mdp), bonus, policy)


class _MaskedBatch:
    """A proxy for the evaluation of the runs where ``is_bounded``, with NaN in every field of the others."""

    def __init__(self, evaluation: _PolicyEvaluation, is_bounded: Mask) -> None:
        self._evaluation, self._is_bounded = evaluation, is_bounded

    def __repr__(self) -> str:
        return f"{self._evaluation!r}, and NaN for {np.sum(~self._is_bounded)} diverged runs"

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        evaluated = getattr(self._evaluation, name)
        field = vars(self)[name] = np.full(self._is_bounded.shape + evaluated.shape[1:], np.nan)
        field[self._is_bounded] = evaluated
        return field
