"""Episodes with a time limit ``T``, in which the time ``t = 0, ..., T - 1`` joins the state.

The pairs ``(t, s)`` are never built as an MDP. Each function makes ``T`` passes over the original one.
"""

from collections.abc import Callable

import numpy as np

from acbook import limits
from acbook.models import MDP
from acbook.models.method import Method
from acbook.models.validation import Array, NoAnswer, require_memory


def require_supported_sampling(method: Method) -> None:
    """Refuse a sampling scheme that has no closed form here, and say what can replace it."""
    if method.replay:
        raise ValueError(
            "The exact theory does not support replay. At a fixed theta, replay changes neither the expected "
            "updates nor the fixed points, so omit it for those. It does change the noise, and the dynamics "
            "once theta moves: estimate those with simulate."
        )
    if method.sampling == "bootstrap-after-restart":
        raise ValueError(
            "The exact theory does not support sampling='bootstrap-after-restart'. Use sample_updates."
        )
    length = method.episodes and method.episodes.length
    if length and length > limits.MAX_RETURN_STEPS:
        raise NoAnswer(
            f"Episodes has length={length:,}; the exact theory's limit is {limits.MAX_RETURN_STEPS:,} "
            "(acbook.limits.MAX_RETURN_STEPS)."
        )
    if length and method.correction == "emphatic":
        raise ValueError(
            "The exact theory does not support correction='emphatic' with a time limit. Use sample_updates."
        )


def compute_time_distribution(mdp: MDP, pi: Array, time_limit: int) -> Array:
    """The long-run probability ``[T, ..., S]`` of time ``t`` and state ``s``: ``mu P_pi^t``, normalised."""
    require_memory(f"The state distributions at {time_limit:,} times", 32 * time_limit * pi[..., 0].size)
    visits = np.empty((time_limit, *pi.shape[:-1]))
    visits[0], backward_transitions = mdp.start, mdp.transitions.T
    for t in range(1, time_limit):
        pair_visits = (visits[t - 1, ..., None] * pi).reshape(-1, mdp.R.size)
        visits[t] = (backward_transitions @ pair_visits.T).T.reshape(pi.shape[:-1]) * ~mdp.is_terminal
    return visits / visits.sum(axis=(0, -1))[..., None]


def average_truncated_sums(
    time_weights: Array, x: Array, last: Array, back_up: Callable[[Array], Array] | None
) -> Array:
    """The mean of ``G_t[..., S, A]`` over ``t``, weighted in each state by ``time_weights[T, ..., S]``.

    ``G_t = x + back_up(G_{t+1})`` and ``G_{T-1} = last``. Without ``back_up``, ``G_t = x``.
    """
    weights = time_weights[..., None] + 1e-300  # a state whose weights underflow gets uniform ones
    weights /= weights.sum(axis=0)
    G, mean = last, weights[-1] * last
    if back_up is None:
        return mean + weights[:-1].sum(axis=0) * x
    for weight in weights[-2::-1]:
        G = x + back_up(G)
        mean = mean + weight * G
    return mean
