"""The Markov chain and the rewards that a table of action probabilities ``pi[..., S, A]`` induces."""

import numpy as np
from scipy import sparse

from acbook._numerics.factorisation import Chains
from acbook.models.mdp import MDP
from acbook.models.validation import Array, Indices, require_memory

MAX_DENSE_STATES = 150  # up to this a dense solve is faster than a sparse one


def is_dense(mdp: MDP) -> bool:
    """Whether ``mdp`` is small enough, or has enough nonzero transitions, for dense linear algebra."""
    return mdp.n_states <= MAX_DENSE_STATES or 4 * mdp.transitions.nnz >= mdp.R.size * mdp.n_states


def build_policy_table(mdp: MDP, actions: Indices) -> Array:
    """The one-hot table ``[S, A]`` of the deterministic policy ``actions[S]``."""
    table = np.zeros(mdp.R.shape)
    table.put(np.arange(0, table.size, mdp.n_actions) + actions, 1.0)
    return table


def build_policy_chain(mdp: MDP, pi: Array, dense: bool | None = None) -> Chains:
    """``P_pi[s, s'] = sum_a pi(a|s) P(s'|s, a)``, with zero rows at terminal states.

    The result is ``[..., S, S]`` if ``dense``, which defaults to ``is_dense(mdp)``. Otherwise it is a
    ``csr_array``, or a flat list of them for a batch.
    """
    S, A = mdp.R.shape
    tables = pi.reshape(-1, S, A)
    dense = is_dense(mdp) if dense is None else dense
    chain_bytes = 24 * S * S if dense else 64 * (S + mdp.transitions.nnz)
    require_memory("The Markov chains of these policies", len(tables) * chain_bytes)
    if dense and is_dense(mdp):
        return (tables.swapaxes(0, 1) @ mdp.P).swapaxes(0, 1).reshape(*pi.shape[:-2], S, S)
    chains = []
    for table in tables:
        pairs = np.flatnonzero(table > 0).astype(mdp.transitions.indices.dtype)
        indptr = np.append(0, np.bincount(pairs // A, minlength=S).cumsum()).astype(pairs.dtype)
        chains.append(sparse.csr_array((table.take(pairs), pairs, indptr), (S, S * A)) @ mdp.transitions)
    if dense:
        return np.reshape([chain.toarray() for chain in chains], (*pi.shape[:-2], S, S))
    return chains if pi.ndim > 2 else chains[0]


def compute_next_values(mdp: MDP, v: Array) -> Array:
    """``(P v)[..., s, a] = sum_s' P(s'|s, a) v[..., s']``; 0 at terminal states and unavailable actions."""
    return (mdp.transitions @ v.reshape(-1, mdp.n_states).T).T.reshape(*v.shape, mdp.n_actions)


def build_reset_chain(mdp: MDP, P: Array) -> Array:
    """The dense chain in which a transition to a terminal state is replaced by a draw from ``mdp.start``."""
    termination = P @ mdp.is_terminal + mdp.is_terminal
    return P * ~mdp.is_terminal + termination[..., None] * mdp.start


def build_sparse_reset_chain(mdp: MDP, P: Chains) -> Chains:
    """The reset chain without fill-in: terminal states lead to the first of them, and it to ``mdp.start``.

    Terminal states take no time, so solve it with ``holding_time=~mdp.is_terminal``.
    """
    if not mdp.is_terminal.any():
        return P
    first, *others = np.flatnonzero(mdp.is_terminal)
    starts = np.flatnonzero(mdp.start)
    rows, columns = [*others, *[first] * len(starts)], [*[first] * len(others), *starts]
    probabilities = np.append(np.ones(len(others)), mdp.start[starts])
    resets = sparse.csr_array((probabilities, (rows, columns)), (mdp.n_states, mdp.n_states))
    if isinstance(P, list):
        return [chain + resets for chain in P]
    return P + (resets.toarray() if isinstance(P, np.ndarray) else resets)
