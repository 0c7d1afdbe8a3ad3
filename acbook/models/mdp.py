"""A finite Markov decision process, validated once and stored sparse."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from numbers import Real
from types import EllipsisType
from typing import TYPE_CHECKING, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from acbook.models.loaders.arrays import (
    Rewards,
    list_outcomes,
    read_mdptoolbox,
    read_quantecon,
    read_rewards,
    to_pair_matrix,
)
from acbook.models.loaders.gymnasium import read_gymnasium
from acbook.models.loaders.transitions import read_transitions
from acbook.models.outcomes import (
    OutcomeList,
    Outcomes,
    build_transition_matrix,
    compute_mean_rewards,
    merge_outcomes,
    reweight_outcomes,
    validate_outcomes,
    warn_of_unused_rewards,
)
from acbook.models.validation import (
    Array,
    Immutable,
    Mask,
    Matrix,
    NoAnswer,
    make_read_only,
    raise_on_invalid_entry,
    require_memory,
    to_finite_array,
    to_float_array,
    to_terminal_mask,
    validate_distribution,
    validate_integer,
)

if TYPE_CHECKING:
    import gymnasium


class Options(TypedDict, total=False):
    """The constructor's keywords, which every loader takes too."""

    start: ArrayLike | Mapping[Hashable, float] | None
    terminal: ArrayLike | Iterable[Hashable] | None
    state_names: Iterable[object] | None
    action_names: Iterable[object] | None


class MDP(Immutable):
    """A finite Markov decision process. It is immutable and keeps no reference to its arguments.

    :param P: transition probabilities ``P[s, a, s']``: dense, a three-dimensional ``coo_array``, or a
        sparse matrix of shape ``(S * A, S)`` whose row ``s * A + a`` belongs to the pair (s, a).
    :param R: rewards ``R[s, a]``, or ``R[s, a, s']`` in any layout that ``P`` may have.
        ``-inf`` marks an unavailable action, whose row of ``P`` is not read.
    :param gamma: the discount, in [0, 1]. It may be left out for average reward.
    :param start: the initial-state distribution; by default uniform on the non-terminal states.
    :param terminal: the states that end an episode, as indices or a boolean mask. Their rows of ``P``
        and ``R`` are not used. At ``gamma = 1`` an absorbing state with zero reward is terminal too.
    :param state_names: one label for each state, for drawings and reports.
    :param action_names: one label for each action.
    """

    #: ``S``, terminal states included.
    n_states: int
    #: ``A``, the most actions that a state can have.
    n_actions: int
    #: The discount, or ``None`` if it was left out.
    gamma: float | None
    #: The initial-state distribution ``[S]``.
    start: Array
    #: ``[S]``: whether each state ends an episode.
    is_terminal: Mask
    #: ``[S, A]``; in a terminal state every action counts as available.
    available: Mask
    #: Every next state and reward that can follow each pair, with its probability.
    outcomes: Outcomes
    #: Mean reward ``[S, A]``: ``-inf`` where unavailable, 0 in terminal states.
    R: Array
    #: ``(S * A, S)``, row ``s * A + a``. Rows of terminal states and unavailable actions are empty.
    transitions: sparse.csr_array
    #: Whether a loader appended the last state, as the next state of terminated outcomes.
    end_appended: bool
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]

    _mutation_hint = "use replace() or build a new one"
    _explicit_start: Array | None
    _explicit_R: Rewards | None = None  # stored for replace(P=...), which may add transitions
    _absorbing_pairs: Mask  # [S, A]: the actions of absorbing states with zero reward
    _gamma_in_rewards = False

    def __init__(
        self,
        P: Matrix,
        R: Matrix,
        gamma: float | None = None,
        start: ArrayLike | None = None,
        terminal: ArrayLike | Iterable[int] | None = None,
        state_names: Iterable[object] | None = None,
        action_names: Iterable[object] | None = None,
    ) -> None:
        rows = to_pair_matrix("P", P)
        rewards = read_rewards(R, rows)
        self._build(list_outcomes(rows, rewards), gamma, start, terminal, state_names, action_names)
        self._set_attributes(_explicit_R=rewards)

    def _build(
        self,
        outcome_list: OutcomeList,
        gamma: float | None = None,
        start: ArrayLike | None = None,
        terminal: object = None,
        state_names: Iterable[object] | None = None,
        action_names: Iterable[object] | None = None,
        end_appended: bool = False,
    ) -> Self:
        """Validate a loader's outcomes and initialise this model from them."""
        (S, A), gamma = outcome_list.shape, _validate_gamma(gamma)
        self._set_attributes(n_states=S, n_actions=A, gamma=gamma, end_appended=end_appended)
        states = _validate_names("state_names", state_names, S, end_appended)
        actions = _validate_names("action_names", action_names, A)
        is_terminal = to_terminal_mask(terminal, S, end_appended)
        listed = outcome_list.mark_pairs()
        used = listed & ~outcome_list.mark_pairs(np.isneginf(outcome_list.reward)) & ~is_terminal[:, None]
        used_outcomes = outcome_list.select(used.ravel()[outcome_list.pair] & (outcome_list.probability != 0))
        if (
            end_appended
        ):  # a table lists nothing for a wall, or for a state that is entered only on termination
            is_terminal |= ~listed.any(axis=1) & (np.bincount(used_outcomes.next, minlength=S) == 0)
        has_no_action = ~used.any(axis=1) & ~is_terminal
        if has_no_action.any():
            raise ValueError(
                f"State {states[np.argmax(has_no_action)]} has no available action. Give it one whose "
                "reward is not -inf, or list it in terminal."
            )
        validate_outcomes(used_outcomes, used, states, actions)
        warn_of_unused_rewards(outcome_list, is_terminal, states)

        is_active = np.isin(
            np.arange(S),
            used_outcomes.state[(used_outcomes.next != used_outcomes.state) | (used_outcomes.reward != 0)],
        )
        absorbing_pairs = used & ~is_active[:, None] & is_active.any()
        if gamma == 1:
            is_terminal |= absorbing_pairs.any(axis=1)
            used_outcomes = used_outcomes.select(~absorbing_pairs.ravel()[used_outcomes.pair])
        outcomes, available = merge_outcomes(used_outcomes), used | is_terminal[:, None]
        self._set_attributes(
            is_terminal=is_terminal,
            available=available,
            outcomes=outcomes,
            R=np.where(available, compute_mean_rewards(outcomes).reshape(S, A), -np.inf),
            transitions=build_transition_matrix(outcomes, S),
            state_names=states,
            action_names=actions,
            _absorbing_pairs=absorbing_pairs,
        )
        self._set_start(start)
        return self

    def _set_start(self, start: ArrayLike | None) -> None:
        distribution = ~self.is_terminal / np.sum(~self.is_terminal)
        if start is not None:
            distribution = validate_distribution("start", self.per_state("start", start), (self.n_states,))
        requirement = "an episode cannot start in a terminal state"
        if self.gamma == 1 and self._absorbing_pairs.any():
            requirement += ", which at gamma = 1 includes an absorbing state with zero reward"
        raise_on_invalid_entry("start", distribution, self.is_terminal & (distribution > 0), requirement)
        self._set_attributes(start=distribution, _explicit_start=None if start is None else distribution)

    @classmethod
    def from_transitions(
        cls, rows: Iterable[object], gamma: float | None = None, **options: Unpack[Options]
    ) -> Self:
        """Load rows of (state, action, next state, probability, reward[, terminated]).

        ``rows`` may be tuples, an array or a data frame, and cells may be text. Named columns are identified
        by their headings alone. A pair that has no row is unavailable. Numeric labels come first, in order,
        and other labels as they appear, unless ``state_names`` or ``action_names`` lists them. ``terminal``
        takes labels, and ``start`` a label, a dict or a distribution.
        """
        outcome_list, arguments = read_transitions(rows, dict(options))
        return cls.__new__(cls)._build(outcome_list, gamma, **arguments)

    @classmethod
    def from_gymnasium(cls, env: object, gamma: float | None = None, **options: Unpack[Options]) -> Self:
        """Load an environment that publishes a table ``P[s][a]`` and initial states, or a bare table.

        States keep their indices, and every outcome flagged ``terminated`` leads to one terminal state,
        appended last. A wrapper that may change the model is refused. For the time limit see :meth:`unroll`.
        """
        outcome_list, arguments = read_gymnasium(env, {"gamma": gamma, **options})
        return cls.__new__(cls)._build(outcome_list, **arguments)

    @classmethod
    def from_quantecon(cls, ddp: object, gamma: float | None = None, **options: Unpack[Options]) -> Self:
        """Load a ``DiscreteDP`` in either formulation. Pairs that it leaves out are unavailable."""
        P, R, beta = read_quantecon(ddp)
        return cls(P, R, beta if gamma is None else gamma, **options)  # type: ignore[arg-type]

    @classmethod
    def from_mdptoolbox(
        cls, P: Matrix, R: Matrix, gamma: float | None = None, **options: Unpack[Options]
    ) -> Self:
        """Load pymdptoolbox's ``P[a, s, s']``, as an array or a list of dense or sparse matrices.

        ``R`` is ``R[s]``, ``R[s, a]``, or ``R[a, s, s']`` in any form that ``P`` may have.
        """
        rows, rewards = read_mdptoolbox(P, R, options.get("terminal"))
        return cls(rows, rewards, gamma, **options)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        terminal = f" ({self.is_terminal.sum()} terminal)" if self.is_terminal.any() else ""
        return f"<MDP: {self.n_states} states{terminal}, {self.n_actions} actions, gamma={self.gamma}>"

    @cached_property
    def P(self) -> Array:
        """The transition probabilities as a dense array ``[S, A, S]``, made on first use."""
        S, A = self.R.shape
        require_memory(f"The dense P of {S:,} states (mdp.transitions is sparse)", 8 * S * A * S)
        return make_read_only(self.transitions.toarray().reshape(S, A, S))

    @cached_property
    def payoffs(self) -> Array:
        """The mean reward of each stored transition, aligned with ``transitions.data``."""
        first, next_state, probability, reward = self.outcomes
        if len(reward) == self.transitions.nnz:
            return reward
        weighted_rewards = build_transition_matrix(
            Outcomes(first, next_state, probability * reward, reward), self.n_states
        )
        return make_read_only(weighted_rewards.data / self.transitions.data)

    def discount(self) -> float:
        """``gamma``, for a computation that requires a discount."""
        if self.gamma is None:
            raise ValueError(
                "This MDP has no gamma. Give one with mdp.replace(gamma=...), or use average reward."
            )
        if self.gamma == 1 and not self.is_terminal.any():
            raise NoAnswer(
                "gamma = 1 and there is no terminal state, so the policy never terminates. "
                "List the terminal states, lower gamma, or use average reward."
            )
        return self.gamma

    def per_state(self, name: str, value: Matrix, axis: int = 0) -> Array:
        """``value`` as a float64 array, with zeros for the appended terminal state if ``axis`` lacks it.

        Any other shape is returned unchanged, for the caller to check. ``name`` is for messages.
        """
        array = to_float_array(name, value)
        if self.end_appended and -array.ndim <= axis < array.ndim and array.shape[axis] == self.n_states - 1:
            return np.insert(array, self.n_states - 1, 0, axis=axis)
        return array

    def replace(
        self,
        *,
        P: Matrix | None = None,
        R: Matrix | None = None,
        gamma: float | EllipsisType | None = ...,
        start: ArrayLike | EllipsisType | None = ...,
    ) -> MDP:
        """The same model with other transitions, rewards, discount or initial-state distribution.

        Without ``R``, each transition keeps its reward. Unavailable actions remain so unless both ``P``
        and ``R`` are given.
        """
        gamma = self.gamma if gamma is ... else _validate_gamma(gamma)
        start = self._explicit_start if start is ... else start
        if gamma != self.gamma and self._gamma_in_rewards and R is None:
            raise ValueError("The final rewards were discounted by gamma. Replace gamma first, then unroll.")
        if P is None and R is None and ((gamma == 1) == (self.gamma == 1) or not self._absorbing_pairs.any()):
            result = copy.copy(self)
            result._set_attributes(gamma=gamma)
            result._set_start(start)
            return result
        (S, A), old_outcomes, rewards = self.R.shape, self._list_outcomes(), self._explicit_R
        rows = (
            build_transition_matrix(merge_outcomes(old_outcomes), S) if P is None else to_pair_matrix("P", P)
        )
        shape = () if R is None else np.shape(R)
        if rows.shape != self.transitions.shape or (self.end_appended and shape == (S - 1, A, S - 1)):
            hint = ", whose last state is the terminal one that the loader appended" * self.end_appended
            raise ValueError(f"P and R must have the states and actions of {self}{hint}.")
        if R is not None:
            rewards = read_rewards(self.per_state("R", R) if shape == (S - 1, A) else R, rows)
        outcome_list = (
            reweight_outcomes(old_outcomes, rows) if rewards is None else list_outcomes(rows, rewards)
        )
        if P is None or R is None:
            terminal_rows = (self.is_terminal & ~self._absorbing_pairs.any(axis=1))[:, None]
            outcome_list = outcome_list.select(
                (old_outcomes.mark_pairs() | terminal_rows).ravel()[outcome_list.pair]
            )
        # A state that was terminal only for being absorbing is reassessed, if it has transitions.
        is_reassessed = (self._absorbing_pairs & outcome_list.mark_pairs(outcome_list.probability != 0)).any(
            axis=1
        )
        terminal = self.is_terminal & ~is_reassessed
        result = MDP.__new__(MDP)
        result._build(
            outcome_list, gamma, start, terminal, self.state_names, self.action_names, self.end_appended
        )
        result._set_attributes(_explicit_R=rewards, _gamma_in_rewards=self._gamma_in_rewards and R is None)
        return result

    def unroll(self, T: int, final: ArrayLike | None = None) -> MDP:
        """The model that stops after ``T`` steps. Its state ``t * S + s`` is state ``s`` at time ``t``.

        ``final[s]`` is paid to an episode that is in ``s`` at time ``T``, as ``gamma * final[s]`` more
        reward for the last step. A model that has no ``gamma`` is not discounted.
        """
        (S, A), T = self.R.shape, validate_integer("T", T, 1)
        gamma = 1.0 if self.gamma is None else self.gamma
        final = np.zeros(S) if final is None else self.per_state("final", final)
        final = to_finite_array("final", final, (S,))
        ended = self.is_terminal & ~(self._absorbing_pairs.any(axis=1) & (final != 0))
        raise_on_invalid_entry("final", final, ended & (final != 0), "it must be 0 in a terminal state")
        _, pair, next_state, probability, reward = self._list_outcomes()
        require_memory(f"{T:,} steps of this model", (T + 1) * (80 * len(pair) + 40 * S * A + 100 * S))
        t = np.arange(T)[:, None]
        outcome_list = OutcomeList(
            ((T + 1) * S, A),
            (t * S * A + pair).ravel(),
            ((t + 1) * S + next_state).ravel(),
            np.tile(probability, T),
            np.append(np.tile(reward, T - 1), reward + gamma * final[next_state]),
        )
        start, terminal = np.pad(self.start, (0, T * S)), np.append(np.tile(ended, T), np.ones(S, dtype=bool))
        names = [f"{name} at {t}" for t in range(T + 1) for name in self.state_names]
        result = MDP.__new__(MDP)._build(outcome_list, gamma, start, terminal, names, self.action_names)
        result._set_attributes(_gamma_in_rewards=bool(final.any()) or self._gamma_in_rewards)
        return result

    def as_env(self) -> gymnasium.Env[int, int]:
        """A Gymnasium environment that samples this model. It needs Gymnasium, and has no time limit."""
        from acbook.models.environment import ModelEnv

        options = {name: getattr(self, name) for name in ("gamma", "state_names", "action_names")}
        return ModelEnv(self.outcomes, self.start, self.is_terminal, self.available, **options)

    def _list_outcomes(self) -> OutcomeList:
        """The outcomes, with the self-loops of the absorbing states that only ``gamma = 1`` made terminal."""
        self_loops = np.flatnonzero(self._absorbing_pairs & (self.gamma == 1))
        return OutcomeList(
            (self.n_states, self.n_actions),
            np.append(self.outcomes.pair, self_loops),
            np.append(self.outcomes.next, self_loops // self.n_actions),
            np.append(self.outcomes.probability, np.ones(len(self_loops))),
            np.append(self.outcomes.reward, np.zeros(len(self_loops))),
        )


def require_mdp(mdp: object) -> MDP:
    """Raise ``TypeError`` unless ``mdp`` is an MDP. An example's ``(mdp, policy)`` pair is not."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"mdp must be an MDP; got {type(mdp).__name__}.")
    return mdp


def _validate_gamma(gamma: object) -> float | None:
    if isinstance(gamma, np.ndarray) and gamma.ndim == 0:
        gamma = gamma.item()
    if gamma is not None and not (isinstance(gamma, Real) and 0 <= float(gamma) <= 1):
        raise ValueError(f"gamma must be a number in [0, 1]; got {gamma!r}.")
    return None if gamma is None else float(gamma)


def _validate_names(name: str, labels: object, count: int, end_appended: bool = False) -> tuple[str, ...]:
    if labels is not None and (isinstance(labels, str) or not isinstance(labels, Iterable)):
        raise TypeError(f"{name} must be a list of {count} labels; got {labels!r:.80}.")
    names = tuple(map(str, range(count - end_appended) if labels is None else labels))
    if end_appended and len(names) == count - 1:
        return (*names, "(end)" if "end" in names else "end")
    if len(names) != count:
        raise ValueError(f"{name} must have {count - end_appended} labels; got {len(names)}.")
    return names
