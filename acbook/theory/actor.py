"""The actor's expected update, and the bias that an approximate critic causes in it."""

from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from acbook.models import MDP, Softmax
from acbook.models.choices import Choices
from acbook.models.validation import Array, to_finite_array
from acbook.theory.divergence import mask_diverged_runs
from acbook.theory.td_solver import TDSolver, build_td_solver


@mask_diverged_runs
def actor_direction(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: ArrayLike | None = None,
    w: ArrayLike | None = None,
    *,
    q: ArrayLike | None = None,
    **choices: Unpack[Choices],
) -> Array:
    """The actor's expected update ``E[psi delta]``, as ``[..., K]``; by default ``grad J / horizon``.

    ``w=None`` is the critic's fixed point. To use a table of state values, pass it as ``w`` with no
    ``critic``. Given action values ``q[S, A]`` instead, the update is ``E[psi q(S, A)]``.
    """
    model = build_td_solver(mdp, policy, theta, critic, **choices)
    if q is None:
        return model.compute_actor_update(*model.compute_errors_and_values(w))
    if critic is not None or w is not None or model.method.actor_trace:
        raise ValueError("q replaces the TD error, so it cannot be combined with critic, w or actor_trace.")
    q = mdp.per_state("q", q)
    if q.shape == mdp.R.shape:
        q = np.where(mdp.available & model.structure.reachable[:, None], q, 0)
    return model.compute_score_product(to_finite_array("q", q, mdp.R.shape))


@mask_diverged_runs
def bellman_residual(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: ArrayLike | None = None,
    w: ArrayLike | None = None,
    **choices: Unpack[Choices],
) -> Array:
    """``Delta = r_pi + gamma P_pi v - v`` for ``v = Phi w``, minus the gain under average reward."""
    model = build_td_solver(mdp, policy, theta, critic, **choices)
    return model.average_over_actions(model.compute_mean_td_errors(w))


def visit_score(mdp: MDP, policy: Softmax, theta: ArrayLike) -> Array:
    """``grad log eta``, as ``[S, K]``, and 0 where ``eta = 0``; without terminal states, ``grad log d``.

    A TD(0) critic whose features span these columns leaves the actor unbiased.
    """
    model = build_td_solver(mdp, policy, theta, None, False)
    eta = model.compute_occupancy(model.pi)
    model.require_no_underflow(eta)
    return (_compute_occupancy_gradient(model, eta) / np.where(model.structure.visited, eta, np.inf)).T


def _compute_occupancy_gradient(model: TDSolver, eta: Array) -> Array:
    """``grad eta = gamma eta (grad P_pi) (I - gamma P_pi)^-1``, as ``[K, S]``."""
    model.require_accurate_occupancy_gradient(eta)
    weighted_scores = ((eta[:, None] * model.pi)[..., None] * model.psi).reshape(model.mdp.R.size, -1)
    eta_grad_P = (model.mdp.transitions.T @ weighted_scores).T
    return model.apply_resolvent(model.pi, model.gamma, model.gamma * eta_grad_P, transpose=True)


@mask_diverged_runs
def bias_from_error(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: ArrayLike | None = None,
    w: ArrayLike | None = None,
    critic_trace: float = 0,
) -> Array:
    """``E_d[psi delta] - grad J / Z``, computed as ``gamma E_d[psi (P e)(S, A)]`` from ``e = v - v_pi``."""
    model = build_td_solver(mdp, policy, theta, critic, critic_trace=critic_trace)
    model.require_accurate_value_error(w)
    e = model.compute_values(w) - model.v
    return model.compute_score_product(model.gamma * model.structure.compute_next_values(e))


@mask_diverged_runs
def bias_from_residual(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: ArrayLike | None = None,
    w: ArrayLike | None = None,
    critic_trace: float = 0,
) -> Array:
    """The same bias, computed as ``-sum_s Delta(s) grad eta(s) / Z`` from the Bellman residual."""
    model = build_td_solver(mdp, policy, theta, critic, False, critic_trace=critic_trace)
    Delta = model.average_over_actions(model.compute_mean_td_errors(w))
    eta = model.compute_occupancy(model.pi)
    return -Delta @ _compute_occupancy_gradient(model, eta).T / eta.sum()
