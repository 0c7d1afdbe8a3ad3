"""Advantage estimators: GAE, V-trace, and the group baselines of RLOO and GRPO."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from acbook._arrays import get_array_module, to_array
from acbook.batched.kernels import compute_discounted_sums
from acbook.batched.samples import RolloutBatch
from acbook.models.validation import Array, validate_number, validate_option, validate_threshold


def _compute_td_terms(batch: RolloutBatch, values: ArrayLike, gae_lambda: float) -> tuple[Array, Array]:
    """Return the TD errors, and ``gamma * lambda`` where the episode continues and 0 elsewhere."""
    if not isinstance(batch, RolloutBatch):
        raise TypeError(f"batch must be the RolloutBatch that collect returns; got {batch!r:.80}.")
    if (gamma := batch.mdp.gamma) is None:
        raise ValueError("The batch's MDP has no discount; collect from mdp.replace(gamma=...).")
    deltas = batch.rewards + gamma * batch.gather_next_values(values) - batch.gather_values(values)
    decay = gamma * validate_number("gae_lambda", gae_lambda, 1)
    return deltas, np.where(batch.terminated | batch.truncated, 0.0, decay)


def compute_gae(batch: RolloutBatch, values: ArrayLike, gae_lambda: float) -> Array:
    """Return ``A[t] = delta[t] + gamma * lambda * A[t + 1]``, for each sample. Schulman et al. (2016).

    The sum never crosses an episode boundary. It bootstraps at a truncation and at the end of the batch. The
    critic's targets, the lambda-returns, are ``A + batch.gather_values(values)``.

    :param values: ``[S]`` or ``[run, S]``. The values of terminal states are taken as 0.
    """
    deltas, decays = _compute_td_terms(batch, values, gae_lambda)
    return compute_discounted_sums(deltas, decays, batch.backend)


class VTrace(NamedTuple):
    """What :func:`compute_vtrace` returns. Both are ``[run, env, step]``."""

    #: The critic's regression targets.
    targets: Array
    #: The weights of the policy gradient, which include the clipped ratio.
    advantages: Array


def compute_vtrace(
    batch: RolloutBatch,
    values: ArrayLike,
    probabilities: ArrayLike,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
    gae_lambda: float = 1.0,
) -> VTrace:
    """Return V-trace's targets and advantages for the policy ``probabilities``. Espeholt et al. (2018).

    With ``rho = min(rho_bar, ratio)`` and ``c = min(c_bar, ratio)``, a target exceeds its state's value by
    ``e[t] = rho[t] * delta[t] + gamma * lambda * c[t] * e[t + 1]``, and the advantage is
    ``rho[t] * (delta[t] + gamma * lambda * e[t + 1])``. On policy, both are those of :func:`compute_gae`.
    """
    deltas, decays = _compute_td_terms(batch, values, gae_lambda)
    ratios = batch.compute_ratios(probabilities)
    rho = ratios.clip(None, validate_threshold("rho_bar", rho_bar))
    c = ratios.clip(None, validate_threshold("c_bar", c_bar))
    corrections = compute_discounted_sums(rho * deltas, c * decays, batch.backend)
    deltas[..., :-1] += decays[..., :-1] * corrections[..., 1:]
    return VTrace(batch.gather_values(values) + corrections, rho * deltas)


def compute_group_advantages(
    returns: ArrayLike,
    baseline: Literal["leave_one_out", "mean"] = "leave_one_out",
    divide_by_std: bool = False,
) -> Array:
    """Subtract a baseline from each return, within the groups that lie along the last axis.

    RLOO subtracts the mean of the other returns. GRPO subtracts the group's ``"mean"`` and divides by its
    population standard deviation. A group of equal returns gives 0.
    """
    xp = get_array_module(returns)
    groups = to_array("returns", returns, xp)
    if groups.ndim == 0 or (size := groups.shape[-1]) < 2:
        raise ValueError(f"returns needs groups of at least 2 on its last axis; got shape {groups.shape}.")
    advantages = groups - groups[..., :1]  # exactly 0 in a constant group, whose mean might be rounded
    advantages -= advantages.mean(axis=-1, keepdims=True)
    if divide_by_std:
        deviations = advantages.std(axis=-1, keepdims=True)
        advantages /= xp.where(deviations > 0, deviations, 1)
    is_leave_one_out = validate_option("baseline", baseline, "leave_one_out", "mean") == "leave_one_out"
    return advantages * (size / (size - 1)) if is_leave_one_out else advantages
