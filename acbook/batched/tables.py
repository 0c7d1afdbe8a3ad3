"""The tables that a training loop passes in: logits, action probabilities and state values."""

from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from acbook._arrays import get_array_module, to_array, to_host
from acbook.models import softmax
from acbook.models.mdp import MDP, require_mdp
from acbook.models.policy import validate_policy_table
from acbook.models.validation import SUM_TOLERANCE, Array


def compute_softmax(logits: ArrayLike, mdp: MDP) -> Array:
    """Return the action probabilities of ``logits[..., S, A]``. An unavailable action gets 0."""
    xp = get_array_module(logits)
    table, shape = to_array("logits", logits, xp), require_mdp(mdp).R.shape
    if table.shape[-2:] != shape:
        raise ValueError(f"logits must end in the axes {shape}, states by actions; got {table.shape}.")
    if not mdp.available.all():
        table = xp.where(xp.asarray(mdp.available), table, -np.inf)
    with np.errstate(invalid="ignore"):  # a diverged run gets NaN
        return softmax.compute_softmax(table)


def validate_table(name: str, value: ArrayLike, runs: int, shape: tuple[int, ...], xp: ModuleType) -> Array:
    """Return a table of ``shape``, shared or given for each run, as ``[run, *shape]``."""
    table = to_array(name, value, xp)
    if table.shape not in (shape, (runs, *shape)):
        raise ValueError(f"{name} must have shape {shape}, or {(runs, *shape)} by run; got {table.shape}.")
    return table if table.ndim > len(shape) else xp.broadcast_to(table, (runs, *shape))


def validate_probabilities(value: ArrayLike, mdp: MDP, runs: int, xp: ModuleType) -> tuple[Array, bool]:
    """Return a policy as ``[run, S, A]``, and whether a run has diverged, in which case its table is NaN."""
    pi = validate_table("probabilities", value, runs, mdp.R.shape, xp)
    is_valid = (abs(softmax.sum_over_actions(pi) - 1).max() <= SUM_TOLERANCE) & (pi.min() >= 0)
    if is_valid and (mdp.available.all() or not (pi * xp.asarray(~mdp.available)).any()):
        return pi, False
    # On the host, name the invalid entry, or fill in the unused rows of terminal states.
    pi = to_host(pi)
    is_diverged = np.isnan(pi[:, ~mdp.is_terminal]).any(axis=(1, 2), keepdims=True)
    if is_diverged.all():
        raise ValueError("probabilities has NaN in every run. If training diverged, lower the step sizes.")
    uniform = mdp.available / mdp.available.sum(axis=1, keepdims=True)
    pi = validate_policy_table("probabilities", mdp, np.where(is_diverged, uniform, pi))
    return xp.asarray(np.where(is_diverged, np.nan, pi)), bool(is_diverged.any())
