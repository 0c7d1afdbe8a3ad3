"""What a critic converges to: TD(lambda), least squares, SARSA and the compatible critic."""

from functools import cached_property
from typing import Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from acbook._numerics.eigenvalues import Spectrum, compute_accurate_eigenvalues
from acbook._numerics.least_squares import Equations, Span
from acbook.models import MDP, Softmax
from acbook.models.choices import Choices, Objective, Sarsa
from acbook.models.method import Method
from acbook.models.validation import Array, to_finite_array, validate_option
from acbook.theory.divergence import mask_diverged_runs
from acbook.theory.fixed_policy import flatten_pairs
from acbook.theory.structure import append_gain, require_dense_size
from acbook.theory.td_solver import TDSolver, build_td_solver


@mask_diverged_runs
def td_system(
    mdp: MDP, policy: Softmax, theta: ArrayLike, critic: ArrayLike | None = None, **choices: Unpack[Choices]
) -> tuple[Array, Array]:
    """``(M, b)`` of the critic's expected update ``b - M w``.

    With ``T = Phi^T D (I - gamma lambda P_pi)^-1``, ``M = T (I - gamma P_pi) Phi`` and ``b = T r_pi``.
    Under a time limit, the trace stops at the limit.
    """
    return build_td_solver(mdp, policy, theta, critic, **choices).system


@mask_diverged_runs
def td_fixed_point(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: ArrayLike | None = None,
    w: ArrayLike | None = None,
    **choices: Unpack[Choices],
) -> Array:
    """``w*`` with ``M w* = b``, stable or not. Of several, the one that TD reaches from ``w`` (default 0).

    Under average reward the gain is appended.
    """
    return build_td_solver(mdp, policy, theta, critic, **choices).solve_fixed_point(w)


@mask_diverged_runs
def td_eigenvalues(
    mdp: MDP, policy: Softmax, theta: ArrayLike, critic: ArrayLike | None = None, **choices: Unpack[Choices]
) -> Array | Spectrum:
    """The eigenvalues of ``M`` on the subspace of the critic's updates, by increasing real part.

    The critic's ODE is stable exactly when the first has a positive real part. The array is real if they all
    are. If ``M`` is numerically singular, those below 1e-14 of the largest are returned as 0.
    """
    z = compute_eigenvalues(build_td_solver(mdp, policy, theta, critic, **choices))
    return z if z.imag.any() else z.real


def compute_eigenvalues(model: TDSolver) -> Spectrum:
    """:func:`td_eigenvalues`, as complex numbers."""
    M, basis = model.system[0], model.structure.critic_span.basis
    return compute_accurate_eigenvalues(basis.T @ M @ basis, lambda: basis.T @ model.inverse @ basis)


@mask_diverged_runs
def best_fit(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: ArrayLike | None = None,
    values: ArrayLike | None = None,
    **choices: Unpack[Choices],
) -> Array:
    """The minimum-norm ``w`` that minimises ``|Phi w - values|`` under the critic's state weights, so that
    ``Phi w`` is the projection of ``values`` (default ``v_pi``).

    Under average reward the fit is up to a constant, and the true gain is appended.
    """
    model = build_td_solver(mdp, policy, theta, critic, **choices)
    if values is None:
        w = model.fit_values(model.v)
    else:
        w = model.fit_values(to_finite_array("values", mdp.per_state("values", values), (mdp.n_states,)))
    return append_gain(w, np.squeeze(model.true_values[1], -1)) if model.structure.average else w


@mask_diverged_runs
def value_error(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: ArrayLike | None = None,
    w: ArrayLike | None = None,
    **choices: Unpack[Choices],
) -> Array:
    """The root mean square of ``Phi w - v_pi`` under the critic's normalised state weights.

    Under average reward the best constant is subtracted first.
    """
    model = build_td_solver(mdp, policy, theta, critic, **choices)
    error = model.remove_constant(model.compute_values(w) - model.v)
    d = model.critic_weights / model.critic_weights.sum(axis=-1, keepdims=True)
    return np.hypot.reduce(np.sqrt(d) * abs(error), axis=-1)


class _SarsaSystem:
    """SARSA as TD on the chain of flattened state-action pairs."""

    def __init__(
        self, mdp: MDP, policy: Softmax, theta: ArrayLike, features: ArrayLike | None, choices: Choices
    ) -> None:
        if "critic" in choices:
            raise TypeError("SARSA takes no critic; pass its features[S, A, m] as features.")
        self.model = model = build_td_solver(mdp, policy, theta, **choices)
        if model.structure.average:
            raise ValueError("This closed form needs objective='discounted'. Use MeanField with Sarsa.")
        self.method = Method(mdp, policy, Sarsa(features))
        #: The weight of each pair, and its expected sum of rewards along the trace.
        self.d = model.compute_positive_pair_weights(model.critic_weights)
        self.r = flatten_pairs(model.sum_along_trace(model.structure.rewards, model.method.critic_trace))

    @cached_property
    def x(self) -> Array:
        """The features, as ``[m, S * A]``."""
        m, phi = self.method.n_weights, self.method.phi
        require_dense_size("SARSA's matrix", m)
        return np.eye(m) if phi is None else phi.reshape(-1, m).T

    def apply_td_operator(self, w: Array) -> Array:
        """``E[q_w(S, A) - gamma q_w(S', A') | s, a]``, summed along the trace."""
        model, q = self.model, (w @ self.x).reshape(*w.shape[:-1], *self.model.mdp.R.shape)
        next_values = model.structure.compute_next_values(model.average_over_actions(q))
        bootstrap, last = model.split_bootstrap(next_values)
        return flatten_pairs(q - model.sum_along_trace(bootstrap, model.method.critic_trace, last))


@mask_diverged_runs
def sarsa_system(
    mdp: MDP, policy: Softmax, theta: ArrayLike, features: ArrayLike | None = None, **choices: Unpack[Choices]
) -> tuple[Array, Array]:
    """``(M, b)`` of SARSA's expected update for ``q_w = features[S, A, m] @ w``; ``None`` is tabular.

    Without a trace, ``M = E[x (x - gamma x')^T]`` and ``b = E[x R]``, where ``x = features[S, A]``.
    """
    sarsa = _SarsaSystem(mdp, policy, theta, features, choices)
    T = sarsa.x * sarsa.d[..., None, :]
    columns = sarsa.apply_td_operator(sarsa.model.insert_batch_axes(np.eye(len(sarsa.x))))
    return T @ np.moveaxis(columns, 0, -1), np.vecdot(T, sarsa.r[..., None, :])


@mask_diverged_runs
def sarsa_fixed_point(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    features: ArrayLike | None = None,
    w: ArrayLike | None = None,
    **choices: Unpack[Choices],
) -> Array:
    """The fixed point that SARSA reaches from ``w`` (default 0). Tabular weights are ``w[s * A + a]``."""
    sarsa = _SarsaSystem(mdp, policy, theta, features, choices)
    model, structure = sarsa.model, sarsa.model.structure
    w = sarsa.method.validate_weights(np.zeros(sarsa.method.n_weights) if w is None else w)[0]
    updated = structure.updated_pairs.ravel()
    if features is None and structure.is_closed:
        v = model.apply_resolvent(
            model.pi_corrected, model.gamma, model.average_over_actions(structure.rewards)
        )
        q = structure.rewards + model.gamma * structure.compute_next_values(v)
        return np.where(updated, flatten_pairs(q), w)
    model.require_accurate_times()
    return Equations(Span(sarsa.x, updated), sarsa.d, sarsa.apply_td_operator).solve_with_refinement(
        sarsa.r, w
    )


@mask_diverged_runs
def fisher_matrix(mdp: MDP, policy: Softmax, theta: ArrayLike, **choices: Unpack[Choices]) -> Array:
    """``F = E[psi psi^T]`` under the actor's state weights, which are ``d`` by default."""
    model = build_td_solver(mdp, policy, theta, **choices)
    return model.sum_score_outer_products(model.pair_weights)


@mask_diverged_runs
def compatible_critic(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    target: Literal["return", "td"] = "return",
    **choices: Unpack[Choices],
) -> Array:
    """The minimum-norm ``w`` of the critic ``psi . w``.

    Least squares on returns solves ``F w = E[psi q_pi]``. TD(lambda), with ``target="td"``, solves
    ``F w = E[psi sum_k (gamma lambda)^k R_k]``, which for TD(0) is the myopic ``E[psi r]``.
    """
    model = build_td_solver(mdp, policy, theta, **choices)
    validate_option("target", target, "return", "td")
    if model.pi_corrected is not model.pi:
        raise ValueError("The compatible critic needs on-policy actions; use correction='ratios'.")
    if target == "return":
        model.structure.require_time_homogeneous("compatible_critic(target='return')")
        return _fit_advantage(model)
    model.require_accurate_times()
    returns = model.sum_along_trace(model.structure.rewards, model.method.critic_trace)
    return model.fit_compatible_weights(returns, model.critic_weights if model.method.episodes else None)


def _fit_advantage(model: TDSolver) -> Array:
    model.require_accurate_advantages()
    return model.fit_compatible_weights(model.advantage.mean)


@mask_diverged_runs
def natural_gradient(
    mdp: MDP, policy: Softmax, theta: ArrayLike, objective: Objective = "discounted"
) -> Array:
    """``F^+ grad J``, which is the effective horizon times the compatible critic; or ``F^+ grad gain``."""
    model = build_td_solver(mdp, policy, theta, objective=objective)
    Z = 1 if model.structure.average else model.compute_occupancy(model.pi).sum(axis=-1, keepdims=True)
    return Z * _fit_advantage(model)
