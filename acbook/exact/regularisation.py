"""The entropy bonus, or KL penalty, that is added to each reward."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from acbook.models.mdp import MDP
from acbook.models.policy import validate_policy_table
from acbook.models.validation import Array, NoAnswer, validate_number


class Regulariser(NamedTuple):
    """The bonus ``tau (log pi_ref - log pi)``. For entropy regularisation ``log_reference`` is ``None``."""

    tau: float
    log_reference: Array | None

    @np.errstate(over="ignore", invalid="ignore")
    def compute_bonus(self, mdp: MDP, log_pi: Array) -> Array:
        """The bonus ``[..., S, A]``, which is 0 at terminal states and unavailable actions."""
        log_ratio = -log_pi
        if self.log_reference is not None:
            is_excluded = self.log_reference == -np.inf
            if (is_infinite := is_excluded & (log_pi > -np.inf)).any():
                *_, state, action = np.argwhere(is_infinite)[0]
                raise NoAnswer(
                    f"The KL divergence is infinite: reference[{state}, {action}] is 0, but the policy takes "
                    "that action. Make the entry positive, or the action unavailable with a reward of -inf."
                )
            log_ratio = np.where(is_excluded, -np.inf, self.log_reference - log_pi)
        return np.where(mdp.available & ~mdp.is_terminal[:, None], self.tau * log_ratio, 0)


def validate_regulariser(mdp: MDP, entropy: float | None, reference: ArrayLike | None) -> Regulariser:
    """Validate the arguments ``entropy`` and ``reference``."""
    tau = 0.0 if entropy is None else validate_number("entropy", entropy)
    if reference is None:
        return Regulariser(tau, None)
    if entropy is None:
        raise ValueError("reference requires entropy=tau, the coefficient of the KL penalty.")
    table = validate_policy_table("reference", mdp, reference)
    if table.ndim > 2:
        raise ValueError(f"reference must be one table of shape {mdp.R.shape}; got {table.shape}.")
    return Regulariser(tau, compute_log_probabilities(table))


@np.errstate(divide="ignore", invalid="ignore")
def compute_log_probabilities(pi: Array) -> Array:
    """``log pi``. Near 1 it is computed from the other probabilities, to avoid cancellation."""
    return np.where(pi > 0.5, np.log1p(-np.sum(pi, axis=-1, where=pi <= 0.5, keepdims=True)), np.log(pi))
