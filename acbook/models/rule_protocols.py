"""The types of an update rule and its arguments, for editors and type checkers."""

from typing import Any, Protocol

import numpy as np

from acbook.models.validation import Array


class Parameters(Protocol):
    """``p``: what a rule updates. Each name in ``memory`` and ``constants`` is a further attribute."""

    #: The actor's parameters.
    theta: Array
    #: The critic's weights.
    w: Array

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None: ...


class Transition(Protocol):
    """``x``: one transition, with the policy and the features evaluated at the step's initial parameters."""

    state: int
    action: int
    next_state: int
    reward: float
    #: The discount of the next value: 0 at the end of an episode, and 1 under average reward.
    gamma: float
    #: Whether the transition reached a terminal state.
    terminated: np.bool_
    #: Whether the sampler starts a new trajectory after this transition, although it did not terminate.
    truncated: np.bool_
    #: The critic's features, now and at the next step.
    phi: Array
    phi_next: Array
    #: The score function, ∇ log π(A | S), and log π(A | S).
    psi: Array
    log_pi: float
    #: The importance-sampling ratio, which is 1 on policy.
    rho: float
    #: The entropy of π(· | S), and its gradient in θ.
    entropy: float
    entropy_gradient: Array
    #: The decay of an eligibility trace apart from λ: γ, but 1 under restarts, and 0 as a trajectory starts.
    carry: float
    #: ``state_weights[state]``.
    weight: float
    #: The factor γᵗ of ``Episodes``.
    gamma_t: float
    #: With a critic of actions: a draw A′, log π(A′ | S′), and the mean of ``phi`` over the action.
    next_action: int
    log_pi_next: float
    phi_mean: Array


class Rule(Protocol):
    """A function that updates ``p`` in place, given the actor's and the critic's step sizes."""

    def __call__(self, p: Parameters, x: Transition, alpha: float, beta: float, /) -> None: ...
