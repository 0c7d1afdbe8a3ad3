"""The outcomes of each state-action pair: unvalidated, as a loader lists them, and as an MDP stores them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from acbook.models.validation import SUM_TOLERANCE, Array, Indices, Mask

REWARD_ON_ARRIVAL_HINT = (
    "To pay it once at the end, add gamma times it to the reward of each transition into that state, with "
    "rewards that depend on the next state. Otherwise set it to 0"
)


class Outcomes(NamedTuple):
    """The outcomes of the pair ``k = s * A + a`` are entries ``first[k]`` to ``first[k + 1] - 1``.

    They are distinct, and sorted by next state, then by reward.
    Terminal states and unavailable actions have none.
    """

    first: Indices
    next: Indices
    probability: Array
    reward: Array

    @property
    def pair(self) -> Indices:
        """The pair ``s * A + a`` that each outcome follows."""
        return np.repeat(np.arange(len(self.first) - 1), np.diff(self.first))


class OutcomeList(NamedTuple):
    """Unvalidated outcomes in any order. A pair is unavailable if missing or if its reward is ``-inf``."""

    shape: tuple[int, int]
    pair: Indices
    next: Indices
    probability: Array
    reward: Array

    @property
    def state(self) -> Indices:
        """The state that each outcome leaves."""
        return self.pair // self.shape[1]

    def select(self, keep: Mask) -> OutcomeList:
        """The outcomes that ``keep`` marks."""
        if keep.all():
            return self
        return OutcomeList(
            self.shape, self.pair[keep], self.next[keep], self.probability[keep], self.reward[keep]
        )

    def mark_pairs(self, marked: Mask | slice = slice(None)) -> Mask:
        """``[S, A]``: the pairs that have a marked outcome."""
        found = np.zeros(self.shape, dtype=bool)
        found.ravel()[self.pair[marked]] = True
        return found


def validate_outcomes(
    outcome_list: OutcomeList, used: Mask, states: Sequence[str], actions: Sequence[str]
) -> None:
    """Require the outcomes of each ``used`` pair to be a probability distribution with finite rewards."""
    (S, A), pair, next_state, probability, reward = outcome_list
    for name, column, invalid, requirement in (
        ("P", probability, ~np.isfinite(probability) | (probability < 0), "be finite and not negative"),
        ("R", reward, ~np.isfinite(reward), "be finite, or -inf for an unavailable action"),
    ):
        if invalid.any():
            k = np.argmax(invalid)
            s, a = divmod(pair[k], A)
            raise ValueError(
                f"{name}[{s}, {a}, {next_state[k]}] is {column[k]:g} (state {states[s]}, "
                f"action {actions[a]}, next state {states[next_state[k]]}); it must {requirement}."
            )
    sums = np.bincount(pair, probability, S * A).reshape(S, A)
    invalid = used & (abs(sums - 1) > SUM_TOLERANCE)
    if invalid.any():
        s, a = np.argwhere(invalid)[0]
        hint = "" if sums[s, a] else " To make the action unavailable, set its reward to R = -inf."
        raise ValueError(
            f"P[{s}, {a}] (state {states[s]}, action {actions[a]}) sums to {sums[s, a]:.8g}, not 1.{hint}"
        )


def warn_of_unused_rewards(outcome_list: OutcomeList, is_terminal: Mask, states: Sequence[str]) -> None:
    """Warn of a reward in a terminal state's row, unless a transition into that state has the same reward.

    The exception covers a constant step cost and a reward on arrival, which may be written into all rows.
    """
    state, reward = outcome_list.state, outcome_list.reward
    is_unused = is_terminal[state] & np.isfinite(reward) & (reward != 0)
    if is_unused.any():
        entering = ~is_terminal[state] & is_terminal[outcome_list.next] & (outcome_list.probability > 0)
        entering &= np.isfinite(reward)
        # As one complex number, a state and a reward are looked up together.
        repeated = np.isin(
            state[is_unused] + 1j * reward[is_unused], outcome_list.next[entering] + 1j * reward[entering]
        )
        affected = np.setdiff1d(
            np.intersect1d(state[is_unused], outcome_list.next[entering]), state[is_unused][repeated]
        )
        if len(affected):
            unused_reward = reward[is_unused & (state == affected[0])][0]
            warnings.warn(
                f"The reward {unused_reward:g} of terminal state {states[affected[0]]} is never paid, since "
                f"no step is taken there. {REWARD_ON_ARRIVAL_HINT}.",
                stacklevel=4,
            )


def merge_outcomes(outcome_list: OutcomeList) -> Outcomes:
    """Sort the outcomes, add up duplicates, and normalise each pair's probabilities."""
    (S, A), pair, next_state, probability, reward = outcome_list
    transition = pair.astype(np.int64, copy=False) * S + next_state
    if not (transition[1:] > transition[:-1]).all():
        order = np.lexsort((reward, transition))
        transition, probability, reward = transition[order], probability[order], reward[order]
        is_first = np.append(True, (transition[1:] != transition[:-1]) | (reward[1:] != reward[:-1]))
        probability, reward = np.add.reduceat(probability, np.flatnonzero(is_first)), reward[is_first]
        pair, next_state = np.divmod(transition[is_first], S)
    counts = np.bincount(pair, minlength=S * A)
    first, listed = np.append(0, np.cumsum(counts)), counts > 0
    probability = probability / np.repeat(np.add.reduceat(probability, first[:-1][listed]), counts[listed])
    return Outcomes(first.astype(np.int32), next_state.astype(np.int32), probability, reward)  # for SuperLU


def build_transition_matrix(outcomes: Outcomes, n_states: int) -> sparse.csr_array:
    """``P`` with one row for each pair, in which outcomes that share a next state are added up."""
    first, next_state, probability, _ = outcomes
    matrix = sparse.csr_array((probability, next_state, first), (len(first) - 1, n_states))
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def compute_mean_rewards(outcomes: Outcomes) -> Array:
    """The mean reward of each pair: 0 if it has no outcomes, and exact if their rewards are equal."""
    first, _, probability, reward = outcomes
    listed, mean = first[1:] > first[:-1], np.zeros(len(first) - 1)
    low, high = (extreme.reduceat(reward, first[:-1][listed]) for extreme in (np.minimum, np.maximum))
    mean[listed] = np.add.reduceat(probability * reward, first[:-1][listed]).clip(low, high)
    return mean


def reweight_outcomes(outcome_list: OutcomeList, P: sparse.csr_array) -> OutcomeList:
    """The outcomes under other transitions ``P``. Each transition keeps its reward distribution."""
    (_, A), pair, next_state, probability, _ = outcome_list
    old_P = sparse.csr_array((probability, (pair, next_state)), P.shape)
    transitions = P.tocoo()
    lacks_reward = outcome_list.mark_pairs().ravel()[transitions.row] & (
        old_P[transitions.row, transitions.col] == 0
    )
    if lacks_reward.any():
        k = np.argmax(lacks_reward)
        s, a = divmod(transitions.row[k], A)
        raise ValueError(
            f"P[{s}, {a}, {transitions.col[k]}] is a transition with no reward in the model. Give R too; "
            "R=mdp.R gives each pair its mean reward."
        )
    return outcome_list._replace(probability=probability / old_P[pair, next_state] * P[pair, next_state])
