"""Plain trajectories of a fixed policy, for estimators that need many future steps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from acbook.models import MDP, Softmax
from acbook.models.policy import require_model
from acbook.models.validation import Array, require_memory, to_finite_array, validate_integer
from acbook.sampled.alias_tables import get_alias_tables
from acbook.sampled.rng import RandomStream, create_stream_states, sample_categorical


class Rollouts(NamedTuple):
    """``states[run, steps + 1]``, and ``actions`` and ``rewards`` as ``[run, steps]``."""

    states: NDArray[np.int64]
    actions: NDArray[np.int64]
    rewards: Array


def rollouts(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    *,
    steps: int,
    runs: int,
    seed: int = 0,
    start: ArrayLike | None = None,
    first_action: int | None = None,
) -> Rollouts:
    """Follow the policy, with no restarts. A run that terminates stays in its terminal state, earning 0.

    :param start: the initial-state distribution; by default the model's.
    :param first_action: taken at the first step, instead of a sampled action.
    """
    require_model(mdp, policy)
    steps, runs, A = validate_integer("steps", steps, 1), validate_integer("runs", runs, 1), mdp.n_actions
    require_memory(f"{runs:,} rollouts of {steps:,} steps", 8 * runs * (3 * steps + 2 * A))
    theta = to_finite_array("theta", policy.parameters(mdp, theta), (policy.n_params,))
    probabilities = np.ascontiguousarray(policy.probabilities(theta, mdp).T)
    mdp = mdp if start is None else mdp.replace(start=start)
    if first_action is not None:
        first_action = validate_integer("first_action", first_action, 0, A - 1)
        for state in np.flatnonzero((mdp.start > 0) & ~mdp.available[:, first_action])[:1]:
            raise ValueError(f"first_action {first_action} is unavailable in the initial state {state}.")

    tables = get_alias_tables(mdp)
    stream = RandomStream(create_stream_states(seed, runs))
    states, actions = np.empty((steps + 1, runs), np.int64), np.empty((steps, runs), np.int64)
    rewards = np.empty((steps, runs))
    states[0] = tables.sample_state(mdp.R.size, stream.draw_integer())
    for t in range(steps):
        sampled_actions = sample_categorical(probabilities.take(states[t], axis=1), A, stream.draw_integer())
        actions[t] = first_action if t == 0 and first_action is not None else sampled_actions
        states[t + 1], rewards[t] = tables.sample_outcome(states[t] * A + actions[t], stream.draw_integer())
    return Rollouts(states.T, actions.T, rewards.T)
