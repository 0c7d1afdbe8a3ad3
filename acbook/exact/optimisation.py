"""Optimal values and policies, by policy iteration."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from acbook._numerics.resolvent import LONG_HORIZON, ResolventSolver
from acbook.exact import chain, proper_policies
from acbook.exact.advantages import AdvantageEstimate
from acbook.exact.evaluation import AverageEvaluation, Evaluation
from acbook.exact.modified_policy_iteration import run_modified_policy_iteration, select_first_action
from acbook.exact.regularisation import compute_log_probabilities, validate_regulariser
from acbook.models.mdp import MDP, require_mdp
from acbook.models.softmax import maximise_over_actions, sum_over_actions
from acbook.models.validation import Array, Indices, Mask, NoAnswer

MAX_SOFT_ITERATIONS = 500


@dataclass(frozen=True, eq=False)
class Optimum:
    """Optimal values ``v[S]``, ``J = start . v``, an optimal ``policy[S, A]`` and its most probable
    ``actions[S]``. Without ``entropy`` the policy is deterministic."""

    v: Array
    J: float
    actions: Indices
    policy: Array


@dataclass(frozen=True, eq=False)
class AverageOptimum:
    """The optimal ``gain`` and differential values ``h[S]``, which solve the Bellman optimality equation,
    an optimal ``policy[S, A]`` and its most probable ``actions[S]``."""

    gain: float
    h: Array
    actions: Indices
    policy: Array


def optimal(mdp: MDP, *, entropy: float | None = None, reference: ArrayLike | None = None) -> Optimum:
    """Solve ``v = max_a q``, or with ``entropy=tau`` solve ``v = tau log sum_a exp(q / tau)``.

    ``reference[S, A]`` weights that sum, which is the optimum under a penalty ``tau KL(pi || reference)``.
    For ``gamma < 1``, a tie goes to the action with the lowest index.

    At ``gamma = 1`` the maximum is over the policies that terminate. Where none does, ``v`` is NaN; that is
    an error if an episode can start there, as is a cycle with a positive mean reward.
    """
    gamma = require_mdp(mdp).discount()
    tau, prior_bonus, hard_mdp = _apply_reference(mdp, entropy, reference)
    if gamma == 1:
        restore = partial(proper_policies.restore_proper_policy, hard_mdp)
        actions = proper_policies.find_proper_policy(hard_mdp)
        evaluation, _ = _run_policy_iteration(hard_mdp, Evaluation, gamma, actions, restore)
    else:
        v, actions = run_modified_policy_iteration(hard_mdp, gamma)
        if v is not None and not tau:
            return Optimum(v, float(v @ mdp.start), actions, chain.build_policy_table(mdp, actions))
        evaluation, estimate = _run_policy_iteration(hard_mdp, Evaluation, gamma, actions)
        evaluation = evaluation if tau else _break_ties(mdp, gamma, evaluation, estimate)
    if tau:
        evaluation = _run_soft_policy_iteration(mdp, evaluation, tau, prior_bonus)
    return Optimum(evaluation.v.copy(), float(evaluation.J), *_extract_policy(evaluation.policy))


def optimal_average(
    mdp: MDP, *, entropy: float | None = None, reference: ArrayLike | None = None
) -> AverageOptimum:
    """Solve ``h + gain = max_a (r + P h)``, or its soft form. Episodes reset, and ``gamma`` is ignored.

    Some policies may be multichain, but the model must have one closed class, and no higher gain outside it.
    """
    tau, prior_bonus, hard_mdp = _apply_reference(require_mdp(mdp), entropy, reference)
    get_closed_class = cache(partial(proper_policies.find_closed_class, hard_mdp))
    restore = partial(proper_policies.restore_unichain_policy, hard_mdp, get_closed_class)
    actions = restore(None, run_modified_policy_iteration(hard_mdp, 0.999)[1])
    evaluation, _ = _run_policy_iteration(hard_mdp, AverageEvaluation, 1.0, actions, restore)
    if tau:
        evaluation = _run_soft_policy_iteration(mdp, evaluation, tau, prior_bonus)
    return AverageOptimum(float(evaluation.gain), evaluation.h, *_extract_policy(evaluation.policy))


def _apply_reference(
    mdp: MDP, entropy: float | None, reference: ArrayLike | None
) -> tuple[float, Array, MDP]:
    """Return tau, ``tau log reference``, and the MDP with that added: a deterministic policy's rewards."""
    tau, log_reference = validate_regulariser(mdp, entropy, reference)
    if log_reference is None or not tau:
        return tau, np.zeros(1), mdp
    prior_bonus = tau * np.where(mdp.is_terminal[:, None], 0, log_reference)
    return tau, prior_bonus, mdp.replace(R=mdp.R + prior_bonus)


def _extract_policy(pi: Array) -> tuple[Indices, Array]:
    """Return the first action that is the most probable up to rounding, and a writable copy of ``pi``."""
    return select_first_action((1 - 1e-12) * maximise_over_actions(pi) <= pi.T), pi.copy()


def _run_policy_iteration[Result: (Evaluation, AverageEvaluation)](
    mdp: MDP,
    result_type: type[Result],
    gamma: float,
    actions: Indices,
    restore: Callable[[Result, Indices], Indices] | None = None,
    min_threshold: float = 1.0,
) -> tuple[Result, AdvantageEstimate]:
    """Policy iteration from ``actions``. ``restore`` replaces an improved policy that cannot be evaluated.

    A state switches action for an advantage above ``threshold`` times the rounding error. Its threshold
    doubles after a marginal switch, and a repeated policy ends the loop, so that ties cannot cause cycling.
    """
    threshold, visited_policies = np.full((mdp.n_states, 1), float(min_threshold)), set()
    while (key := hash(actions.tobytes())) not in visited_policies:
        visited_policies.add(key)
        evaluation = result_type(mdp, chain.build_policy_table(mdp, actions))
        is_alternative = (evaluation.policy == 0) & ~mdp.is_terminal[:, None]
        advantage, error = estimate = _resolve_advantage_signs(evaluation, is_alternative)
        is_improvement = (advantage > threshold * error + 1e-300) & is_alternative
        if not is_improvement.any():
            break
        is_changed = is_improvement.any(axis=1)
        threshold[is_changed & ~(advantage > 1e7 * error).any(axis=1)] *= 2
        actions = np.where(is_changed, np.where(is_improvement, advantage, 0).argmax(axis=1), actions)
        if len(visited_policies) > 1 and error.max() < 1e187:
            actions = _propagate_improvements(mdp, gamma, actions, is_changed, advantage - error)
        actions = restore(evaluation, actions) if restore else actions
    return evaluation, estimate


def _break_ties(mdp: MDP, gamma: float, optimum: Evaluation, estimate: AdvantageEstimate) -> Evaluation:
    """Rerun policy iteration from the first tied actions, and accept the result if it has the same values."""
    # Between recurrent classes, rounding errors accumulate over the horizon.
    threshold = max(1, min(1 / (1 - gamma), LONG_HORIZON) / 100)
    is_tied = (estimate.advantage >= -threshold * estimate.error) | (optimum.policy > 0)
    actions = select_first_action(is_tied.T)
    if optimum.policy[np.arange(mdp.n_states), actions].all():
        return optimum
    with suppress(NoAnswer):  # a tied policy may have a longer horizon, and exceed a limit
        tied, _ = _run_policy_iteration(mdp, Evaluation, gamma, actions, min_threshold=threshold)
        if np.allclose(tied.v, optimum.v, rtol=1e-7, atol=0):
            return tied
    return optimum


def _resolve_advantage_signs(
    evaluation: Evaluation | AverageEvaluation, is_alternative: Mask
) -> AdvantageEstimate:
    """``q - v`` if that determines the sign at every alternative action, or else the refined advantage."""
    with suppress(NoAnswer):  # the values may overflow float64 although the advantages do not
        estimate = evaluation.estimate_advantage()
        if (1e-7 * abs(estimate.advantage) > estimate.error).all(where=is_alternative):
            return estimate
    return evaluation.refine_advantage()


def _propagate_improvements(
    mdp: MDP, gamma: float, actions: Indices, is_changed: Mask, advantage: Array
) -> Indices:
    """Direct states towards the changed states, wherever the discounted sum of advantages on the way is
    non-negative. Without this step, policy iteration on a corridor improves one state an iteration."""
    states = np.arange(mdp.n_states)
    candidates, can_reach = proper_policies.find_actions_towards(mdp, is_changed, np.isfinite(advantage))
    candidates = np.where(can_reach & ~is_changed, candidates, actions)
    improvement = np.where(is_changed, advantage[states, actions], 0)
    next_improvement = chain.compute_next_values(mdp, improvement)[states, actions]
    continues = np.where(is_changed, next_improvement > improvement, can_reach)
    P = chain.build_policy_chain(mdp, chain.build_policy_table(mdp, candidates) * continues[:, None])
    if (solver := ResolventSolver(P, gamma)).is_ill_conditioned.any():
        return actions
    total = solver.estimate(np.where(candidates != actions, advantage[states, candidates], improvement))
    return np.where(total >= 0, candidates, actions)


@np.errstate(over="ignore", invalid="ignore")
def _run_soft_policy_iteration[Result: (Evaluation, AverageEvaluation)](
    mdp: MDP, evaluation: Result, tau: float, prior_bonus: Array
) -> Result:
    """Iterate ``pi <- softmax((q + prior_bonus) / tau)``, from the best deterministic policy."""
    preferences = evaluation.refine_advantage().advantage  # q + prior_bonus, up to a constant in each state
    # NaN marks an action that precludes termination. In a state where all do, the policy is arbitrary.
    preferences[~np.isfinite(preferences).any(axis=1, keepdims=True) & np.isfinite(mdp.R + prior_bonus)] = 0
    is_allowed = np.isfinite(preferences)
    cause = None
    for _ in range(MAX_SOFT_ITERATIONS):
        preferences = np.where(is_allowed, np.nan_to_num(preferences), -np.inf)
        gaps = maximise_over_actions(preferences)[:, None] - preferences
        weights = np.exp(-gaps / tau)
        pi = weights / sum_over_actions(weights)[:, None]
        max_log_pi = maximise_over_actions(compute_log_probabilities(pi))[:, None]
        entropy_bonus = gaps - tau * max_log_pi  # -tau log pi
        bonus = np.where(is_allowed & ~mdp.is_terminal[:, None], prior_bonus + entropy_bonus, 0)
        try:
            evaluation = type(evaluation)(mdp, pi, bonus)
            advantage, error = evaluation.refine_advantage()
        except NoAnswer as reason:
            cause = reason
            break
        preferences = advantage - entropy_bonus
        is_usable = is_allowed & np.isfinite(advantage)
        centred = advantage - np.vecdot(pi, np.where(is_usable, advantage, 0))[:, None]
        if not (is_usable & (abs(centred) > 1e-9 * tau + error)).any():
            return evaluation
    raise NoAnswer(
        f"Soft policy iteration does not converge with entropy={tau:g}. Either a policy can earn reward and "
        "entropy for ever by never terminating or never entering the closed class, or its probabilities or "
        "values are outside the range of float64. Use a gamma below 1, or a different entropy."
    ) from cause
