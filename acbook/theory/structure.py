"""The parts of a method that do not depend on theta: the sampled states and the critic's features."""

from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from acbook import limits
from acbook._numerics.factorisation import Chains
from acbook._numerics.least_squares import Span
from acbook._numerics.unichain import find_recurrent_states
from acbook.exact import chain
from acbook.models import MDP, graphs
from acbook.models.method import Method
from acbook.models.validation import Array, Indices, Mask, NoAnswer, make_read_only, require_memory
from acbook.theory.episodes import require_supported_sampling


def require_dense_size(description: str, row_count: int) -> None:
    """Refuse a dense square matrix of more than ``limits.MAX_DENSE_ROWS`` rows."""
    if row_count > limits.MAX_DENSE_ROWS:
        raise NoAnswer(
            f"{description} would need a dense {row_count:,} x {row_count:,} matrix "
            f"({8 * row_count**2 / 2**20:,.0f} MiB); the limit is {limits.MAX_DENSE_ROWS:,} rows "
            "(acbook.limits.MAX_DENSE_ROWS)."
        )


class TransitionTable(NamedTuple):
    """Transitions, each with its probability given the state and the action."""

    state: Indices
    action: Indices
    next: Indices
    probability: Array
    reward: Array


_TRANSITION_CACHE: WeakKeyDictionary[MDP, tuple[TransitionTable, sparse.csr_array]] = WeakKeyDictionary()


def _get_transitions(mdp: MDP) -> tuple[TransitionTable, sparse.csr_array]:
    """An MDP's transitions, and their probabilities as a matrix ``[S * A, transition]``. Both are cached."""
    if mdp not in _TRANSITION_CACHE:
        first, next_state, probability, reward = mdp.outcomes
        state, action = map(make_read_only, np.divmod(mdp.outcomes.pair, mdp.n_actions))
        columns = np.arange(len(reward), dtype=first.dtype)
        matrix = sparse.csr_array((probability, columns, first), (mdp.R.size, len(reward)))
        _TRANSITION_CACHE[mdp] = TransitionTable(state, action, next_state, probability, reward), matrix
    return _TRANSITION_CACHE[mdp]


class MethodStructure:
    """A :class:`Method` that the exact theory covers. Under average reward, ``w`` here ends with the gain."""

    def __init__(self, method: Method) -> None:
        require_supported_sampling(method)
        self.method, self.mdp, self.policy = method, method.mdp, method.policy
        self.average, self.gamma, self.phi = method.average, method.gamma, method.phi
        self.n_weights = method.n_weights + self.average
        self.interest = np.ones(self.mdp.n_states) if method.state_weights is None else method.state_weights
        episodes = method.episodes
        self.time_limit = int(episodes.length) if episodes and episodes.length else None
        #: ``method.sampling``, except that episodes with no time limit are ``"unbroken"``.
        self.sampling = "unbroken" if episodes and not self.time_limit else method.sampling
        #: The actor's update at time ``t`` of an episode is multiplied by ``actor_discount ** t``.
        self.actor_discount = self.gamma if episodes and episodes.discounted else 1.0
        #: Whether the TD error omits the next state's value at the time limit.
        self.terminates_at_limit = bool(episodes and episodes.length and not episodes.bootstrap)
        self._initial_states = method.initial_distribution > 0
        #: The states that some actions can reach. All others are given the reward and the value 0.
        self.reachable = self._find_reachable_states(self._initial_states, self.mdp.available)
        self.rewards = np.where(self.mdp.available & self.reachable[:, None], self.mdp.R, 0)
        self._taken_actions = self.mdp.available if method.behaviour is None else method.behaviour > 0
        if self.actor_discount < 1 and not self.time_limit:
            self._require_termination()

    def _require_termination(self) -> None:
        termination = chain.compute_next_values(self.mdp, self.mdp.is_terminal.astype(float))
        if not (termination * self._taken_actions)[self.visited].any():
            raise NoAnswer(
                "With Episodes(length=None, discounted=True) an episode never terminates, so gamma ** t and "
                "the actor's update tend to 0. Give a length, or discounted=False."
            )

    def require_time_homogeneous(self, description: str) -> None:
        """Refuse ``Episodes`` under which an update depends on the time within the episode."""
        if self.time_limit or self.actor_discount < 1:
            raise ValueError(
                f"{description} does not support sampling={self.method.episodes}, under which an update "
                "depends on the time within the episode. Estimate it with simulate or sample_updates."
            )

    def _find_reachable_states(self, sources: Mask, actions: Mask, step_limit: float = np.inf) -> Mask:
        """The non-terminal states that ``actions[S, A]`` reach in fewer than ``step_limit`` steps."""
        graph = chain.build_policy_chain(self.mdp, actions.astype(float))
        graph = chain.build_sparse_reset_chain(self.mdp, graph) if self.average else graph
        return (graphs.count_steps_to(graph.T, sources) < step_limit) & ~self.mdp.is_terminal

    @cached_property
    def _reachable_by_behaviour(self) -> Mask:
        if self.method.behaviour is None and not self.time_limit:
            return self.reachable
        return self._find_reachable_states(
            self._initial_states, self._taken_actions, self.time_limit or np.inf
        )

    def build_trajectory_chain(self, pi: Array) -> Chains:
        """The reset chain of ``pi``. A state that is never sampled leads to an initial state."""
        P = chain.build_policy_chain(self.mdp, pi * self._reachable_by_behaviour[:, None])
        unreachable = np.flatnonzero(~self._reachable_by_behaviour & ~self.mdp.is_terminal)
        if len(unreachable):
            indices = unreachable, np.full_like(unreachable, self.method.initial_distribution.argmax())
            exits = sparse.csr_array((np.ones(len(unreachable)), indices), (self.mdp.n_states,) * 2)
            exits = exits.toarray() if isinstance(P, np.ndarray) else exits
            P = [member + exits for member in P] if isinstance(P, list) else P + exits
        return chain.build_sparse_reset_chain(self.mdp, P)

    @cached_property
    def visited(self) -> Mask:
        """The states that are sampled in the long run, which are the same for every theta."""
        if self.sampling == "unbroken":
            graph = self.build_trajectory_chain(self._taken_actions.astype(float))
            return find_recurrent_states(graph) & ~self.mdp.is_terminal
        if self.sampling == "iid" or (self.sampling == "restart" and self.gamma == 0):
            return self._initial_states
        return self._reachable_by_behaviour

    @cached_property
    def updated(self) -> Mask:
        """The states whose updates have a positive weight."""
        weighted = self.visited & (self.interest > 0)
        if not weighted.any():
            raise ValueError("state_weights is 0 in every state that is sampled.")
        if self.method.correction == "emphatic" and self.gamma:
            return self._find_reachable_states(weighted, self.mdp.available)
        return weighted

    @cached_property
    def updated_pairs(self) -> Mask:
        """The state-action pairs ``[S, A]`` whose updates have a positive weight."""
        return self.updated[:, None] & self._taken_actions

    @cached_property
    def is_closed(self) -> bool:
        """Whether every TD target bootstraps from a terminal state or from a state that is updated."""
        if self.gamma == 0:
            return True
        if self.terminates_at_limit:
            return False
        if np.array_equal(self.updated, self.reachable):
            return True
        return np.array_equal(self._find_reachable_states(self.updated, self._taken_actions), self.updated)

    def build_initial_weights(self, w: ArrayLike | None) -> Array:
        """The caller's ``w`` with the gain appended. As in ``simulate``, both are 0 by default."""
        w, gain = self.method.validate_weights(np.zeros(self.method.n_weights) if w is None else w)
        return append_gain(w, 0.0 if gain is None else gain) if self.average else w

    def compute_values(self, w: Array) -> Array:
        """``Phi w``, as ``[..., S]``."""
        w = w[..., :-1] if self.average else w
        return w * ~self.mdp.is_terminal if self.phi is None else w @ self.phi.T

    def get_gain(self, w: Array) -> Array | float:
        """The gain ``[..., 1]`` that the TD error subtracts, or 0 under discounting."""
        return w[..., -1:] if self.average else 0.0

    def compute_arrival_values(self, v: Array) -> Array:
        """``v``, except that under average reward a terminal state has the mean value of an initial state."""
        return np.where(self.mdp.is_terminal, (v @ self.mdp.start)[..., None], v) if self.average else v

    def compute_next_values(self, v: Array) -> Array:
        """``E[v(S') | s, a]``."""
        return chain.compute_next_values(self.mdp, self.compute_arrival_values(v))

    def compute_mean_bootstrap_terms(self, w: Array) -> Array:
        """``E[delta - R | s, a]``, which is linear in ``w``."""
        v = self.compute_values(w)
        return self.gamma * self.compute_next_values(v) - (v + self.get_gain(w))[..., None]

    @cached_property
    def transitions(self) -> TransitionTable:
        """The MDP's transitions, with the reward 0 in unreachable states."""
        transitions = _get_transitions(self.mdp)[0]
        reachable = self.reachable[transitions.state]
        return transitions if reachable.all() else transitions._replace(reward=transitions.reward * reachable)

    def average_over_outcomes(self, x: Array) -> Array:
        """``E[x | s, a]`` for ``x[..., transition]``."""
        means = _get_transitions(self.mdp)[1] @ x.reshape(-1, x.shape[-1]).T
        return means.T.reshape(*x.shape[:-1], *self.mdp.R.shape)

    @cached_property
    def unit_weights(self) -> Array:
        """The unit vectors of the critic's parameters."""
        require_dense_size("The critic's TD matrix", self.n_weights)
        require_memory("The critic's features at every pair", 24 * self.n_weights * self.mdp.R.size)
        return np.eye(self.n_weights)

    def sum_critic_features(self, weights: Array) -> Array:
        """``sum_s weights(s) phi(s)``, with the gain's entry under average reward."""
        total = weights if self.phi is None else weights @ self.phi
        return append_gain(total, self.gain_feature * weights.sum(axis=-1)) if self.average else total

    @property
    def gain_feature(self) -> float:
        """The gain's constant feature. The gain has no trace, hence the factor ``1 - lambda``."""
        return self.method.gain_rate * (1 - self.method.critic_trace)

    @cached_property
    def update_features(self) -> Array:
        """The vectors that the TD error multiplies, as ``[m, S]``."""
        features = self.compute_values(self.unit_weights)
        if self.average:
            features[-1] = self.gain_feature
        return features

    @cached_property
    def critic_span(self) -> Span:
        """The subspace of the critic's updates."""
        return Span(self.update_features, self.updated)

    @cached_property
    def score_span(self) -> Span:
        """The subspace of the actor's updates. Its features are functions of the flattened pairs."""
        require_dense_size("A matrix over the policy's parameters", self.policy.n_params)
        differences = self.compute_feature_differences(self.mdp.available.argmax(axis=1))
        return Span(differences, self.updated_pairs.ravel())

    def compute_feature_differences(self, actions: Indices) -> Array:
        """The policy's features minus those of ``actions[..., S]``, as ``[..., K, S * A]``."""
        (S, A), K, features = self.mdp.R.shape, self.policy.n_params, self.policy.features
        require_memory("The policy's features at every pair", 48 * actions.size * A * K)
        features = np.eye(K).reshape(S, A, K) if features is None else features
        differences = features - features[np.arange(S), actions][..., None, :]
        return differences.reshape(*actions.shape[:-1], S * A, K).mT


def append_gain(w: Array, gain: ArrayLike) -> Array:
    """``w[..., m]`` followed by ``gain[...]``."""
    w, gains = np.broadcast_arrays(w, np.expand_dims(gain, -1))
    return np.concatenate([w, gains[..., :1]], axis=-1)


def build_td_structure(method: Method) -> MethodStructure:
    """The structure of a method that the closed forms cover: the built-in rule with a state-value critic."""
    if method.rule is not None or method.critic_kind != "state":
        raise TypeError(
            "This closed form needs the built-in rule and a state-value critic: phi[S, m] or None. For a "
            "rule, Sarsa or Compatible use MeanField. See also sarsa_fixed_point and compatible_critic."
        )
    structure = MethodStructure(method)
    if method.average and (method.actor_trace == 1 or not structure.gain_feature):
        raise ValueError(
            "With objective='average', actor_trace and critic_trace must be below 1 and gain_rate above 0; "
            f"got {method.actor_trace:g}, {method.critic_trace:g} and {method.gain_rate:g}."
        )
    if method.average and method.critic_trace and (method.is_off_policy or np.ptp(structure.interest)):
        raise ValueError("With objective='average', critic_trace supports no behaviour or state_weights.")
    return structure
