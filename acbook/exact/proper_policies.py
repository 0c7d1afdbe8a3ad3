"""Restrict policy iteration to proper policies at ``gamma = 1``, and to unichains for average reward."""

from collections.abc import Callable

import numpy as np

from acbook._numerics.factorisation import Chains
from acbook._numerics.unichain import UnichainSolver, find_recurrent_classes
from acbook.exact import chain
from acbook.exact.advantages import RELATIVE_ERROR
from acbook.exact.evaluation import AverageEvaluation, Evaluation
from acbook.models.graphs import count_steps_to
from acbook.models.mdp import MDP
from acbook.models.validation import Array, Indices, Mask, NoAnswer

_ADVICE = "Or make absorbing states terminal, so that episodes reset, or use optimal with a discount."


def find_actions_towards(
    mdp: MDP, targets: Mask, allowed: Mask, graph: Chains = None
) -> tuple[Indices, Mask]:
    """Return the allowed actions that most reduce the mean distance to ``targets``, and the states that can
    reach them. Distance is the number of edges in ``graph``, by default that of the allowed actions."""
    graph = chain.build_policy_chain(mdp, allowed.astype(float)) if graph is None else graph
    distance = count_steps_to(graph, targets)
    can_reach, P = np.isfinite(distance), mdp.transitions.tocoo()
    distance[~can_reach] = mdp.n_states
    progress = distance[P.row // mdp.n_actions] - distance[P.col]
    can_progress = np.bincount(P.row, progress > 0, mdp.R.size) > 0
    score = np.where(can_progress, np.bincount(P.row, P.data * progress, mdp.R.size), -2 * mdp.n_states)
    return np.where(allowed, score.reshape(mdp.R.shape), -np.inf).argmax(axis=1), can_reach


def find_proper_policy(mdp: MDP) -> Indices:
    """Actions that terminate with probability 1 from every state where some policy does."""
    allowed = mdp.available
    while True:
        actions, can_terminate = find_actions_towards(mdp, mdp.is_terminal, allowed)
        is_improper = allowed & (chain.compute_next_values(mdp, (~can_terminate).astype(float)) > 0)
        if not is_improper.any():
            break
        allowed = allowed & ~is_improper
    if (is_start := ~can_terminate & (mdp.start > 0)).any():
        raise NoAnswer(
            f"gamma = 1, but every policy has a positive probability that it never terminates from start "
            f"state {mdp.state_names[is_start.argmax()]}. Lower gamma, or use optimal_average."
        )
    return np.where(can_terminate, actions, mdp.R.argmax(axis=1))


def restore_proper_policy(mdp: MDP, evaluation: Evaluation, actions: Indices) -> Indices:
    """Revert the changes that close a cycle. A strict improvement closes one only if its gain is positive."""
    previous = evaluation.policy.argmax(axis=1)
    while True:
        P = chain.build_policy_chain(mdp, chain.build_policy_table(mdp, actions))
        cycles = [states for states in find_recurrent_classes(P) if (actions != previous)[states].any()]
        if not cycles:
            return actions
        for states in cycles:
            if _has_higher_gain(mdp, P, actions, states, 0):
                raise NoAnswer(
                    f"gamma = 1 and the optimal value of state {mdp.state_names[states[0]]} is infinite: a "
                    "policy that never terminates earns reward for ever. Lower gamma, or use optimal_average."
                )
            actions[states] = previous[states]


def find_closed_class(mdp: MDP) -> tuple[Chains, Mask]:
    """Return the graph of all available transitions, and the mask of its only closed class."""
    graph = _build_reset_chain(mdp, mdp.available.astype(float))
    first, *others = find_recurrent_classes(graph)
    if others:
        raise NoAnswer(
            f"The mdp is multichain: whatever the actions, states {mdp.state_names[first[0]]} and "
            f"{mdp.state_names[others[0][0]]} cannot reach each other, so each has a gain of its own. "
            f"Solve each part as its own MDP. {_ADVICE}"
        )
    return graph, np.isin(np.arange(mdp.n_states), first)


def restore_unichain_policy(
    mdp: MDP,
    get_closed_class: Callable[[], tuple[Chains, Mask]],
    evaluation: AverageEvaluation | None,
    actions: Indices,
) -> Indices:
    """Keep one recurrent class with an improved action, which has a higher gain, and direct all states to it.

    ``evaluation`` is that of the previous policy, or ``None`` for the initial policy.
    """
    previous = -1 if evaluation is None else evaluation.policy.argmax(axis=1)
    if evaluation is not None and (actions != previous)[is_closed := get_closed_class()[1]].any():
        actions = np.where(is_closed, actions, previous)  # the closed class converges first
    P = _build_reset_chain(mdp, chain.build_policy_table(mdp, actions))
    if len(classes := find_recurrent_classes(P)) == 1:
        return actions
    graph, is_closed = get_closed_class()
    is_changed = (actions != previous) & (is_closed | (evaluation is not None))
    changed_classes = [states for states in classes if is_changed[states].any()]
    best = max(changed_classes, key=lambda states: mdp.R[states, actions[states]].mean())
    is_best = np.isin(np.arange(mdp.n_states), best)
    if evaluation is None or is_closed[best[0]]:
        return np.where(is_best, actions, find_actions_towards(mdp, is_best, mdp.available, graph)[0])
    if _has_higher_gain(mdp, P, actions, best, float(evaluation.gain)):
        raise NoAnswer(
            f"The mdp is multichain: state {mdp.state_names[best[0]]} has a higher optimal gain than state "
            f"{mdp.state_names[is_closed.argmax()]}, which cannot reach it. Remove one of them. {_ADVICE}"
        )
    return restore_unichain_policy(mdp, get_closed_class, evaluation, np.where(is_best, previous, actions))


def _has_higher_gain(mdp: MDP, P: Chains, actions: Indices, states: Indices, gain: float) -> bool:
    """Whether the gain of the recurrent class ``states`` exceeds ``gain`` by more than the rounding error."""
    stationary = UnichainSolver(P[states][:, states], ~mdp.is_terminal[states]).stationary[0]
    centred = mdp.R[states, actions[states]] - gain
    return stationary @ centred > 1e-9 * (stationary @ abs(centred)) + RELATIVE_ERROR * abs(gain)


def _build_reset_chain(mdp: MDP, pi: Array) -> Chains:
    return chain.build_sparse_reset_chain(mdp, chain.build_policy_chain(mdp, pi))
