"""The effects of Markov noise on the updates: their long-run covariance, and the bias of constant-step TD."""

from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from acbook._numerics.least_squares import EPS, TOLERANCE
from acbook.models import MDP, Softmax
from acbook.models.choices import Choices
from acbook.models.validation import (
    Array,
    Indices,
    NoAnswer,
    require_memory,
    require_single_vector,
    validate_number,
)
from acbook.theory.fixed_policy import FixedPolicyModel
from acbook.theory.structure import MethodStructure, TransitionTable, require_dense_size
from acbook.theory.td_errors import compute_bootstrap_terms
from acbook.theory.td_solver import TDSolver, build_td_solver


class TransitionDistribution:
    """The long-run distribution of one sampled transition, over ``transitions``.

    By default these are :func:`list_transitions`. Pass others to split them further, as by a next action.
    """

    def __init__(self, model: FixedPolicyModel, transitions: TransitionTable | None = None) -> None:
        model.structure.require_time_homogeneous("The noise of the updates")
        self._model = model
        self.transitions = list_transitions(model.structure) if transitions is None else transitions
        state, action, _, probability, _ = self.transitions
        #: ``[..., transition]``: the probability given the transition's state, and the joint probability.
        self.conditional_probability = model.pi_b[..., state, action] * probability
        self.probability = model.state_distribution[..., state] * self.conditional_probability

    def sum_by_state(self, states: Indices, x: Array) -> Array:
        """The sums ``[n, ..., S]`` of ``x[..., transition, n]``, grouped by ``states[transition]``."""
        count, S = len(states), self._model.mdp.n_states
        x = np.moveaxis(x, (-2, -1), (0, 1))
        indicator = sparse.csr_array((np.ones(count), (states, np.arange(count))), (S, count))
        return np.moveaxis((indicator @ x.reshape(count, -1)).reshape(S, *x.shape[1:]), 0, -1)

    def sum_future_deviations(self, f: Array) -> Array:
        """``sum_{j >= 1} (E[f(S_j) | S' = s'] - E f)`` for ``f[n, ..., S]``, by the Poisson equation."""
        model, d = self._model, self._model.state_distribution
        if model.structure.sampling == "iid":
            return np.zeros_like(f)
        # An extra pseudo-random function measures how much the sum amplifies rounding errors.
        f = np.concatenate([f, [np.cos(np.arange(f.shape[-1]) ** 2) * np.ones_like(d)]])
        deviations = (f - np.vecdot(f, d)[..., None]) * model.structure.reachable
        if model.structure.sampling == "restart":
            # The sum after a restart is 0, because the occupancy measure is proportional to d.
            sums = model.gamma * model.apply_resolvent(model.pi_b, model.gamma, deviations)
        else:
            sums = model.get_unichain_solver(model.pi_b).solve(deviations)
        if np.any(EPS * np.vecdot(abs(sums[-1]), d) > TOLERANCE):
            raise NoAnswer(
                "At this theta the chain mixes so slowly that float64 cannot sum its autocorrelations."
            )
        return sums[:-1]

    def compute_covariance(self, x: Array, lags: bool = True) -> Array:
        """``C_0 + sum_{j >= 1} (C_j + C_j^T)``, or ``C_0`` unless ``lags``, where ``C_j = Cov(X_0, X_j)`` and
        each transition causes the update ``x[..., transition, n]``."""
        x = x - self.probability[..., None, :] @ x
        weighted = self.probability[..., None] * x
        C_0 = x.mT @ weighted
        if not lags:
            return C_0
        mean_by_state = self.sum_by_state(self.transitions.state, self.conditional_probability[..., None] * x)
        future = np.moveaxis(self.sum_future_deviations(mean_by_state), 0, -2)
        lagged = future @ np.moveaxis(self.sum_by_state(self.transitions.next, weighted), 0, -1)
        return C_0 + lagged + lagged.mT


def list_transitions(structure: MethodStructure) -> TransitionTable:
    """The MDP's transitions. Under average reward, one that terminates is split over the initial states."""
    transitions, start = structure.transitions, structure.mdp.start
    resets = structure.mdp.is_terminal[transitions.next] & structure.average
    initial_states = np.flatnonzero(start)
    repeats = np.where(resets, len(initial_states), 1)
    require_memory("The list of transitions", 64 * repeats.sum())
    transitions = TransitionTable._make(np.repeat(column, repeats) for column in transitions)
    is_split = np.repeat(resets, repeats)
    transitions.next[is_split] = np.tile(initial_states, resets.sum())
    transitions.probability[is_split] *= start[transitions.next[is_split]]
    return transitions


def _compute_error_weights(model: TDSolver, transitions: TransitionTable) -> Array:
    """The factor of each transition's TD error: its state weight times its importance-sampling ratio."""
    if model.method.actor_trace or model.method.critic_trace or model.method.correction == "emphatic":
        raise ValueError("The noise of the updates is supported only without traces or emphatic weights.")
    ratios = model.pi_corrected / np.where(model.pi_b > 0, model.pi_b, 1)
    return model.structure.interest[transitions.state] * ratios[transitions.state, transitions.action]


def compute_td_updates(
    model: TDSolver, distribution: TransitionDistribution, w: ArrayLike | None, actor: bool
) -> Array:
    """The critic's update ``[transition, m]`` at one theta, preceded by the actor's if ``actor``."""
    structure, transitions = model.structure, distribution.transitions
    if w is not None:
        require_single_vector("w", structure.build_initial_weights(w))
    errors = _compute_error_weights(model, transitions) * model.compute_td_errors(w).evaluate_on(transitions)
    phi, width = structure.update_features.T, structure.n_weights + actor * len(model.theta)
    require_memory("The updates of all transitions", 32 * len(errors) * width)
    directions = phi[transitions.state]
    if actor:
        directions = np.hstack([model.psi[transitions.state, transitions.action], directions])
    return errors[:, None] * directions


def td_bias_coefficient(
    mdp: MDP, policy: Softmax, theta: ArrayLike, critic: ArrayLike | None = None, **choices: Unpack[Choices]
) -> Array:
    """``B = -M^-1 sum_{j >= 1} E[M_j eps_0]``, so that constant-step TD(0) has the mean ``w* + beta B``
    up to ``O(beta^2)``. ``M_j`` is the TD matrix of sample ``j`` and ``eps`` the update at ``w*``."""
    model = build_td_solver(mdp, policy, theta, critic, False, **choices)
    structure, distribution = model.structure, TransitionDistribution(model)
    noise = distribution.probability[:, None] * compute_td_updates(model, distribution, None, actor=False)
    noise_by_next_state = distribution.sum_by_state(distribution.transitions.next, noise)
    bootstrap_terms = structure.compute_mean_bootstrap_terms(structure.unit_weights)
    td_rows = -structure.interest * model.average_over_actions(bootstrap_terms)
    correlations = [
        np.vdot(distribution.sum_future_deviations(feature * td_rows), noise_by_next_state)
        for feature in model.equations.U
    ]
    model.require_nonsingular_matrix()
    return -model.equations.response @ np.array(correlations)


def td_stationary_mean(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: ArrayLike | None = None,
    *,
    beta: float,
    **choices: Unpack[Choices],
) -> Array:
    """The exact limit of ``E[w_t]`` for TD(0) with the constant step size ``beta``, started at 0.

    It solves the linear recursion of the vectors ``E[(w_t - w*) 1{S_t = s}]``, and refuses a step size for
    which that recursion diverges. The variance of ``w_t`` can diverge at a smaller step size.
    """
    model = build_td_solver(mdp, policy, theta, critic, False, **choices)
    structure, distribution = model.structure, TransitionDistribution(model)
    if (beta := validate_number("beta", beta)) == 0:
        raise ValueError("beta must be positive; got 0.")
    states, transitions = np.flatnonzero(structure.visited), distribution.transitions
    require_dense_size("The stationary mean of TD", len(states) * structure.n_weights)
    w, basis = model.solve_fixed_point(None), structure.critic_span.basis
    n, m = len(states), basis.shape[1]
    noise = distribution.probability[:, None] * compute_td_updates(model, distribution, None, False) @ basis
    values, gain = structure.compute_values(basis.T), structure.get_gain(basis.T)
    error_gradients = compute_bootstrap_terms(structure, transitions, values, gain)
    error_gradients = (_compute_error_weights(model, transitions) * error_gradients).T
    continuation = {"iid": 0, "unbroken": 1, "restart": model.gamma}[structure.sampling] * ~mdp.is_terminal
    recursion, forcing = np.zeros((n, m, n, m)), np.zeros((n, m))
    for k, state in enumerate(states):
        rows = transitions.state == state
        next_state = transitions.next[rows, None]
        next_sample = continuation[next_state] * (next_state == states)
        next_sample = next_sample + (1 - continuation[next_state]) * model.method.initial_distribution[states]
        phi = structure.update_features[:, state] @ basis
        steps = np.eye(m) + beta * phi[:, None] * error_gradients[rows, None]
        recursion[:, :, k] = np.tensordot(
            distribution.conditional_probability[rows] * next_sample.T, steps, 1
        )
        forcing += beta * next_sample.T @ noise[rows]
    matrix = recursion.reshape(n * m, n * m)
    if (radius := abs(np.linalg.eigvals(matrix)).max(initial=0)) > 1 + 1e-9:
        raise NoAnswer(f"At beta = {beta:g} the mean of w diverges: the spectral radius is {radius:.6g}.")
    if radius > 1 - 1e-9:
        raise NoAnswer(
            f"At beta = {beta:g} the mean of w takes over 1e9 steps to converge, too many for float64. Some "
            "weight is rarely updated, or its feature is tiny. For small beta use td_bias_coefficient."
        )
    return w + basis @ np.linalg.solve(np.eye(n * m) - matrix, forcing.ravel()).reshape(n, m).sum(axis=0)
