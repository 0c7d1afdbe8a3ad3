"""Recurrent classes, the stationary distribution and the Poisson equation of a Markov chain."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from acbook._numerics.extended_precision import to_decimals, to_floats, use_precision
from acbook._numerics.factorisation import Chains
from acbook._numerics.resolvent import SHORT_HORIZON, ResolventSolver, flatten_chains
from acbook.models.validation import Array, Indices, Mask, NoAnswer


def _label_recurrent_classes(P: Chains) -> Indices:
    """The label of each state's recurrent class, and -1 at transient states."""
    graph = P if isinstance(P, sparse.csr_array) and (P.data > 0).all() else sparse.csr_array(P > 0)
    graph.sum_duplicates()  # required by connected_components
    class_count, labels = csgraph.connected_components(graph, connection="strong")
    source_labels = labels.repeat(np.diff(graph.indptr))
    is_closed = np.ones(class_count, dtype=bool)
    is_closed[source_labels[source_labels != labels.take(graph.indices)]] = False
    return np.where(is_closed.take(labels), labels, -1)


def find_recurrent_classes(P: Chains) -> list[Indices]:
    """The states of each recurrent class of one chain, ordered by their first state."""
    labels = _label_recurrent_classes(P)
    states = np.flatnonzero(labels >= 0)
    states = states[np.argsort(labels[states], kind="stable")]
    return sorted(np.split(states, np.flatnonzero(np.diff(labels[states])) + 1), key=lambda group: group[0])


def find_recurrent_states(P: Chains) -> Mask:
    """The mask ``[S]`` of the only recurrent class of one chain. A multichain raises ``NoAnswer``."""
    labels = _label_recurrent_classes(P)
    if ((labels >= 0) & (labels != labels.max())).any():
        first, *others = find_recurrent_classes(P)
        raise NoAnswer(
            f"The mdp is multichain under this policy, with {len(others) + 1} recurrent classes. States "
            f"{first[0]} and {others[0][0]} cannot reach each other. Average reward and the stationary "
            "distribution require exactly one class. Use a policy that connects them, or a discount."
        )
    return labels >= 0


def map_graphs(find_states: Callable[[Chains], Mask], P: Chains) -> Mask:
    """``find_states(chain)`` for each chain, as ``[N, S]``. Equal sparsity patterns share one call."""
    if not isinstance(P, np.ndarray):
        return np.atleast_2d([find_states(chain) for chain in flatten_chains(P)])
    graphs = flatten_chains(P > 0)
    keys = [graph.tobytes() for graph in graphs]
    masks = {key: find_states(graph) for key, graph in dict(zip(keys, graphs, strict=True)).items()}
    return np.array([masks[key] for key in keys], dtype=bool).reshape(-1, P.shape[-1])


class UnichainSolver:
    """Solves N unichains, periodic or not, by regeneration cycles. Results have the shape ``[N, S]``.

    A cycle ends at the regeneration state. ``holding_time[s]`` is the duration of a visit to s.
    """

    def __init__(self, P: Chains, holding_time: Array | Mask | float = 1.0) -> None:
        recurrent = map_graphs(find_recurrent_states, P)
        self._chains, self._holding_time = flatten_chains(P), np.ones(recurrent.shape[-1]) * holding_time
        # Cycles are short if the regeneration state is probable. Three transitions usually find such a state.
        visits = recurrent.astype(float)
        for _ in range(3):
            visits += self._apply_transition(visits)
        self._set_regeneration_states(visits.argmax(axis=-1))
        if self.resolvent.max_horizon > max(SHORT_HORIZON, 300 * visits.shape[-1]):
            discounted = ResolventSolver(self._chains, 1 - 1 / SHORT_HORIZON)
            visits = discounted.estimate(np.ones_like(visits), transpose=True, tolerance=None)
            self._set_regeneration_states(np.where(recurrent, np.fmax(visits, 0), -1).argmax(axis=-1))

    def _apply_transition(self, weights: Array) -> Array:
        if isinstance(self._chains, np.ndarray):
            return np.einsum("ns,nst->nt", weights, self._chains)
        return np.reshape([P.T @ row for row, P in zip(weights, self._chains, strict=True)], weights.shape)

    def _set_regeneration_states(self, states: Indices) -> None:
        self._continues = np.arange(len(self._holding_time)) != states[:, None]
        if isinstance(self._chains, np.ndarray):
            stopped_chains = self._chains * self._continues[..., None]
        else:
            stopped_chains = [P.copy() for P in self._chains]
            for P, state in zip(stopped_chains, states, strict=True):
                P.data[P.indptr[state] : P.indptr[state + 1]] = 0
                P.eliminate_zeros()
        self.resolvent = ResolventSolver(stopped_chains, 1)

    @cached_property
    def _extended_stationary(self) -> np.ndarray:
        """The fraction of a cycle spent in each state, as decimals if the resolvent returned them."""
        first_step = self._apply_transition(1.0 * ~self._continues)
        visits = self.resolvent.solve_extended_precision(first_step, transpose=True)
        if visits.dtype != object:
            return visits * self._holding_time / (visits @ self._holding_time)[:, None]
        for index, is_ill_conditioned in enumerate(self.resolvent.is_ill_conditioned):
            with use_precision(self.resolvent.get_decimal_lu(index).digits if is_ill_conditioned else 30):
                time = to_decimals(visits[index]) * to_decimals(self._holding_time)
                visits[index] = time / time.sum()
        return visits

    @cached_property
    def stationary(self) -> Array:
        """The stationary distribution, with a relative error below 1e-6 in every entry."""
        return to_floats(self._extended_stationary)

    def solve_extended_precision(self, r: Array) -> np.ndarray:
        """Solve ``h = r - gain + P h`` for ``r[n, N, S]``, with h = 0 at the regeneration state."""
        centred, is_ill_conditioned = r, self.resolvent.is_ill_conditioned
        for _ in range(2):  # the second subtraction removes the rounding error of a large gain
            centred = centred - np.vecdot(self.stationary, centred)[..., None]
        durations = self._holding_time * self._continues
        h = self.resolvent.solve_extended_precision(centred * durations * ~is_ill_conditioned[:, None])
        # The gain's error accumulates over a cycle, so a long cycle needs the gain in decimals too.
        for index in np.flatnonzero(is_ill_conditioned).tolist():
            lu = self.resolvent.get_decimal_lu(index)
            for vector, reward in enumerate(map(to_decimals, r[:, index])):
                with use_precision(lu.digits):
                    reward -= reward[self._continues[index].argmin()]
                    reward -= self._extended_stationary[index] @ reward
                    h[vector, index] = lu.solve(reward * to_decimals(durations[index]))
        return h

    def solve(self, r: Array) -> Array:
        """Solve ``h = r - gain + P h`` with ``stationary . h = 0``. The result has the shape of ``r``."""
        h = to_floats(self.solve_extended_precision(r.reshape(-1 if r.size else 1, *self._continues.shape)))
        return (h - np.vecdot(self.stationary, h)[..., None]).reshape(r.shape)
