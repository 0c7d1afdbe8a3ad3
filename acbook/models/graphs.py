"""Reachability in the graph of a dense or sparse Markov chain ``P[S, S]``."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from acbook.models.mdp import MDP
from acbook.models.validation import Array, Mask, NoAnswer


def count_steps_to(P: Array | sparse.sparray, targets: Mask) -> Array:
    """The fewest steps in which one chain can go from each state to a target; ``inf`` if it cannot."""
    reversed_graph = sparse.csr_array(P.T > 0)
    return csgraph.dijkstra(reversed_graph, indices=np.flatnonzero(targets), unweighted=True, min_only=True)


def find_nonterminating_states(mdp: MDP, P: Array | sparse.sparray) -> Mask:
    """The states from which one chain has a positive probability of never terminating."""
    return np.isfinite(count_steps_to(P, np.isinf(count_steps_to(P, mdp.is_terminal))))


def _build_transition_graph(mdp: MDP) -> sparse.csr_array:
    """The adjacency matrix of the transitions of all actions."""
    P, S = mdp.transitions, mdp.n_states
    return sparse.csr_array((P.data, P.indices, P.indptr[:: mdp.n_actions]), shape=(S, S), copy=True)


def find_reachable_states(mdp: MDP, sources: Mask) -> Mask:
    """The sources, and the states to which some actions lead from them."""
    return np.isfinite(count_steps_to(_build_transition_graph(mdp).T, sources))


def require_termination(mdp: MDP, sources: Mask) -> None:
    """Refuse a model in which a softmax policy, which takes every available action, may never terminate."""
    is_nonterminating = find_reachable_states(mdp, sources) & np.isinf(
        count_steps_to(_build_transition_graph(mdp), mdp.is_terminal)
    )
    if is_nonterminating.any():
        state = mdp.state_names[np.argmax(is_nonterminating)]
        raise NoAnswer(f"gamma = 1, but from state {state} the policy never terminates.")
