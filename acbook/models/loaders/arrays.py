"""Read a model from arrays: in acbook's layout, pymdptoolbox's or QuantEcon's. Neither is imported."""

from typing import Any

import numpy as np
from scipy import sparse

from acbook.models.outcomes import REWARD_ON_ARRIVAL_HINT, OutcomeList
from acbook.models.validation import (
    Array,
    Matrix,
    format_entry,
    raise_on_invalid_entry,
    to_float_array,
    to_terminal_mask,
)

type Rewards = Array | sparse.csr_array  # R[s, a], or R[s, a, s'] with one row for each pair


def to_pair_matrix(name: str, value: Any) -> sparse.csr_array:
    """A canonical float64 copy of ``value[s, a, s']``, with one row for each state-action pair."""
    if isinstance(value, list | tuple) and any(map(sparse.issparse, value)):
        raise TypeError(
            f"{name} is a list of sparse matrices, which could be indexed by action or by state. If by "
            "action, use MDP.from_mdptoolbox; if by state, pass scipy.sparse.vstack of the list."
        )
    if not sparse.issparse(value):
        value = to_float_array(name, value)
    elif value.dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers; got {value.dtype}.")
    shape = value.shape
    is_cubic = len(shape) == 3 and shape[0] == shape[2]
    stacked = len(shape) == 2 and sparse.issparse(value) and shape[1] and shape[0] % shape[1] == 0
    if 0 in shape or not (is_cubic or stacked):
        raise ValueError(
            f"{name} must have shape (S, A, S), or (S * A, S) if sparse; got {shape}. "
            f"For {name}[a, s, s'] use MDP.from_mdptoolbox, and for rows of outcomes MDP.from_transitions."
        )
    rows = sparse.csr_array(value.reshape((-1, shape[-1])).astype(np.float64), copy=True)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    return rows


def read_rewards(R: Any, P: sparse.csr_array) -> Rewards:
    """A copy of ``R``, whose shape must match that of the pair matrix ``P``."""
    S, A = P.shape[1], P.shape[0] // P.shape[1]
    _require_unique_entries(R)
    if not sparse.issparse(R) or R.shape == (S, A):
        R = to_float_array("R", R)
    if R.shape == (S, A):
        return R
    if R.shape != (S, A, S) and not (sparse.issparse(R) and R.shape == P.shape):
        raise ValueError(f"R must have shape {(S, A)} or {(S, A, S)}, to match P; got {R.shape}.")
    return to_pair_matrix("R", R)


def list_outcomes(P: sparse.csr_array, R: Rewards) -> OutcomeList:
    """One outcome for each stored transition."""
    S, A = P.shape[1], P.shape[0] // P.shape[1]
    counts = np.diff(P.indptr)
    # An empty row is listed with probability 0, so that only its reward can make it unavailable.
    empty = np.flatnonzero(counts == 0)
    pair = np.append(np.repeat(np.arange(S * A), counts), empty)
    next_state, probability = np.append(P.indices, empty // A), np.append(P.data, np.zeros(len(empty)))
    if isinstance(R, np.ndarray):
        return OutcomeList((S, A), pair, next_state, probability, R.ravel()[pair])
    reward, stored = R[pair, next_state], R.tocoo()
    reward[P.nnz :][np.isin(empty, stored.row[np.isneginf(stored.data)])] = -np.inf
    return OutcomeList((S, A), pair, next_state, probability, reward)


def read_quantecon(ddp: Any) -> tuple[Matrix, Matrix, float]:
    """A ``DiscreteDP`` holds ``Q[s, a, s']`` and ``R[s, a]``, or one row of each for every feasible pair."""
    if not all(hasattr(ddp, name) for name in ("Q", "R", "beta", "s_indices", "a_indices")):
        raise TypeError(f"ddp must be a quantecon.markov.DiscreteDP; got {type(ddp).__name__}.")
    if ddp.s_indices is None:
        return ddp.Q, ddp.R, ddp.beta
    S, A = ddp.Q.shape[1], int(ddp.a_indices.max()) + 1
    pairs, Q = ddp.s_indices.astype(np.int64) * A + ddp.a_indices, sparse.coo_array(ddp.Q)
    R = np.full(S * A, -np.inf)
    R[pairs] = ddp.R
    P = sparse.coo_array((Q.data, (pairs[Q.row], Q.col)), (S * A, S))
    return P, R.reshape(S, A), ddp.beta


def read_mdptoolbox(P: Any, R: Any, terminal: Any) -> tuple[sparse.csr_array, Rewards]:
    """pymdptoolbox puts the action first in ``P`` and in ``R[a, s, s']``, but second in ``R[s, a]``."""
    rows = _interleave_actions("P", P)
    S, A = rows.shape[1], len(P)
    R = np.asarray(R) if isinstance(R, np.matrix) else R  # whose rows are matrices too
    by_action = not sparse.issparse(R) and np.iterable(R) and np.ndim(next(iter(R), 0)) == 2
    for matrix in R if by_action else [R]:
        _require_unique_entries(matrix)
    if by_action:
        return rows, _interleave_actions("R", R)
    rewards = to_float_array("R", R)
    if rewards.shape not in ((S,), (S, A)):
        raise ValueError(f"R must have shape {(S,)}, {(S, A)} or {(A, S, S)}; got {rewards.shape}.")
    if rewards.ndim == 1 and (rewards != rewards[0]).any():  # equal rewards are a constant step cost
        requirement = f"a terminal state's reward is never paid. {REWARD_ON_ARRIVAL_HINT}"
        raise_on_invalid_entry("R", rewards, to_terminal_mask(terminal, S) & (rewards != 0), requirement)
    return rows, np.broadcast_to(rewards.reshape(S, -1), (S, A))


def _interleave_actions(name: str, matrices: Any) -> sparse.csr_array:
    """Row ``s * A + a`` of the result is row ``s`` of ``matrices[a]``."""
    message = f"{name} must hold one (S, S) matrix for each action, as an array (A, S, S) or a list"
    if sparse.issparse(matrices) or not np.iterable(matrices):
        raise TypeError(f"{message}; got {type(matrices).__name__}.")
    blocks = [m if sparse.issparse(m) else to_float_array(name, m) for m in matrices]
    shapes = sorted({block.shape for block in blocks})
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
        raise ValueError(f"{message}; got {len(blocks)} of shape {' and '.join(map(str, shapes))}.")
    stacked = sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return stacked[np.arange(stacked.shape[0]).reshape(len(blocks), -1).T.ravel()]


def _require_unique_entries(R: Any) -> None:
    """SciPy adds up repeated entries, which is right for probabilities but would double a reward."""
    if sparse.issparse(R):
        entries = sparse.coo_array(R)
        flat_indices = np.sort(np.ravel_multi_index(entries.coords, entries.shape))
        repeated = flat_indices[1:][flat_indices[1:] == flat_indices[:-1]]
        if len(repeated):
            entry = format_entry("R", np.unravel_index(repeated[0], entries.shape))
            raise ValueError(
                f"{entry} is listed more than once, which is ambiguous. If each is an outcome, use "
                "MDP.from_transitions; if they are parts of one reward, call R.sum_duplicates() first."
            )
