"""Sampled states and actions, and the gradients that they estimate."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from acbook._arrays import get_array_module, to_array
from acbook.batched.tables import validate_probabilities, validate_table
from acbook.models import softmax
from acbook.models.mdp import MDP
from acbook.models.validation import Array, Indices, Mask, validate_integer
from acbook.sampled.rng import spawn_stream_states


@dataclass(frozen=True, eq=False, repr=False)
class Samples:
    """States and actions, with ``run`` as the first axis. A minibatch is ``[run, sample]``."""

    mdp: MDP
    #: The policy that collected the samples, ``[run, S, A]``.
    probabilities: Array
    states: Indices
    actions: Indices
    #: The probability of each action when it was sampled.
    action_probabilities: Array

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {self.states.shape}>"

    @property
    def _xp(self) -> ModuleType:
        return get_array_module(self.states)

    def _index_by_run(self, states: Indices) -> Indices:
        """Return the indices of ``states`` in a flattened ``[run, S]`` table."""
        offsets = self._xp.arange(len(states)) * self.mdp.n_states
        return states + offsets.reshape(-1, *[1] * (states.ndim - 1))

    @cached_property
    def _state_indices(self) -> Indices:
        return self._index_by_run(self.states)

    @cached_property
    def _pair_indices(self) -> Indices:
        return self._state_indices * self.mdp.n_actions + self.actions

    def _get_policy(self, probabilities: ArrayLike | None) -> Array:
        if probabilities is None:
            return self.probabilities
        return validate_probabilities(probabilities, self.mdp, len(self.states), self._xp)[0]

    def _flatten_values(self, values: ArrayLike) -> Array:
        return validate_table("values", values, len(self.states), (self.mdp.n_states,), self._xp).ravel()

    def _validate_per_sample(self, name: str, value: ArrayLike) -> Array:
        array, shape = to_array(name, value, self._xp), self.states.shape
        if array.shape not in ((), shape):
            raise ValueError(
                f"{name} must be a number or have the samples' shape {shape}; got {array.shape}."
            )
        return array if array.ndim else self._xp.broadcast_to(array, shape)

    def _weight_samples(self, weights: ArrayLike) -> tuple[Array, int]:
        """Return a weight for each sample, and the divisor of a run's sum in its mean."""
        return self._validate_per_sample("weights", weights), math.prod(self.states.shape[1:])

    def _compute_mean_table(self, weights: ArrayLike, indices: Indices, shape: tuple[int, ...]) -> Array:
        sample_weights, divisor = self._weight_samples(weights)
        sums = self._xp.bincount(indices.ravel(), sample_weights.ravel(), math.prod(shape))
        return sums.reshape(shape) / divisor

    def gather_values(self, values: ArrayLike) -> Array:
        """Return ``values[S]`` or ``values[run, S]`` at each sample's state."""
        return self._flatten_values(values).take(self._state_indices)

    def compute_ratios(self, probabilities: ArrayLike) -> Array:
        """Return each sample's importance-sampling ratio: ``probabilities`` over the collecting policy."""
        return self._get_policy(probabilities).ravel().take(self._pair_indices) / self.action_probabilities

    def compute_logit_gradient(self, weights: ArrayLike, probabilities: ArrayLike | None = None) -> Array:
        """Return each run's mean of ``weight * d log pi(action | state) / d logits``, as ``[run, S, A]``.

        By default ``pi`` is the collecting policy.
        """
        pi = self._get_policy(probabilities)
        return softmax.compute_logit_gradient(
            pi, self._compute_mean_table(weights, self._pair_indices, pi.shape)
        )

    def compute_value_gradient(self, weights: ArrayLike) -> Array:
        """Return each run's mean of ``weight * one_hot(state)``, as ``[run, S]``.

        With ``targets - values`` as weights, it is minus the gradient of half the mean squared error.
        """
        return self._compute_mean_table(weights, self._state_indices, self.probabilities.shape[:2])

    def compute_entropy_gradient(self, probabilities: ArrayLike | None = None) -> Array:
        """Return the gradient by the logits of each run's mean policy entropy, as ``[run, S, A]``."""
        pi = self._get_policy(probabilities)
        entropy_terms = -pi * self._xp.log(pi + (pi == 0))
        return softmax.compute_logit_gradient(pi, self.compute_value_gradient(1)[..., None] * entropy_terms)


@dataclass(frozen=True, eq=False, repr=False)
class RolloutBatch(Samples):
    """What ``RolloutCollector.collect`` returns. Each array of samples is ``[run, env, step]``."""

    rewards: Array
    #: The true successor, also where the environment was reset after the step.
    next_states: Indices
    #: Whether the next state is terminal.
    terminated: Mask
    #: Whether the time limit ended the episode. It is false where ``terminated`` is true.
    truncated: Mask
    #: The number of earlier steps in the episode.
    episode_steps: Indices
    #: The backend that sampled.
    backend: str
    _shuffle_seeds: NDArray[np.uint64]

    def gather_next_values(self, values: ArrayLike) -> Array:
        """Return ``values`` at each sample's next state, and 0 where that is terminal."""
        next_values = self._flatten_values(values).take(self._index_by_run(self.next_states))
        return self._xp.where(self.terminated, 0, next_values)

    def iterate_minibatches(
        self, *arrays: ArrayLike, count: int, epochs: int = 1
    ) -> Iterator[tuple[Samples, *tuple[Array, ...]]]:
        """For each epoch, shuffle each run's samples and split them into ``count`` minibatches.

        Yield a minibatch and the matching entries of ``arrays``, such as advantages and value targets. The
        order depends only on the collector's seed, the run and the batch.
        """
        xp, runs, size = self._xp, len(self.states), math.prod(self.states.shape[1:])
        count, epochs = validate_integer("count", count, 1, size), validate_integer("epochs", epochs, 1)
        columns = [self._validate_per_sample(f"arrays[{k}]", array).ravel() for k, array in enumerate(arrays)]
        index_bits, run_offsets = size.bit_length(), xp.arange(runs)[:, None] * size
        for seeds in spawn_stream_states(xp.asarray(self._shuffle_seeds), epochs).T:
            # Sorting random keys that end in the index is several times faster than argsort.
            keys = spawn_stream_states(seeds, size) << index_bits | xp.arange(size, dtype=np.uint64)
            permutations = xp.sort(keys).view(np.int64) & (2**index_bits - 1)
            for k in range(count):
                indices = permutations[:, k * size // count : (k + 1) * size // count] + run_offsets
                states, actions = self.states.take(indices), self.actions.take(indices)
                minibatch = Samples(
                    self.mdp, self.probabilities, states, actions, self.action_probabilities.take(indices)
                )
                yield minibatch, *(column.take(indices) for column in columns)


@dataclass(frozen=True, eq=False, repr=False)
class GroupBatch(Samples):
    """What ``RolloutCollector.collect_groups`` returns: ``[run, group, episode, step]``, padded at the end.

    Its gradients are a mean over episodes of a sum over the steps of each. Their ``weights`` may be given for
    each episode or for each step.
    """

    #: 0 in the padding.
    rewards: Array
    #: True for the steps of an episode, and false in the padding.
    mask: Mask
    #: ``[run, group, episode]``, discounted if the model has a ``gamma``.
    returns: Array

    def _weight_samples(self, weights: ArrayLike) -> tuple[Array, int]:
        array = to_array("weights", weights, self._xp)
        array = (
            array[..., None]
            if array.shape == self.returns.shape
            else self._validate_per_sample("weights", array)
        )
        return self._xp.where(self.mask, array, 0), math.prod(self.returns.shape[1:])
