"""The ODEs that actor-critic follows, their equilibria and stability, and the fluctuations about them."""

from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize

from acbook import limits
from acbook._numerics.ode import SolverOptions, VectorField, solve_ode
from acbook._numerics.pencil import Pencil
from acbook._numerics.stability import compute_eigenvalues, solve_stationary_covariance
from acbook.models import MDP, Softmax
from acbook.models.choices import Box, Critic, RuleChoices
from acbook.models.method import Method, validate_box
from acbook.models.validation import (
    Array,
    NoAnswer,
    raise_on_invalid_entry,
    require_memory,
    require_single_vector,
    to_finite_array,
    validate_number,
)
from acbook.theory.divergence import mask_diverged_runs
from acbook.theory.fields import ClosedFormField, Field, Linearisation, Memory, concatenate_vectors
from acbook.theory.fixed_policy import FixedPolicyModel
from acbook.theory.rule_field import RuleField
from acbook.theory.structure import build_td_structure, require_dense_size


class _Trajectory(NamedTuple):
    t: Array
    theta: Array
    w: Array


class Flow(_Trajectory):
    """A solution of an ODE at the times ``t``: ``theta[..., time, K]``, and ``w[..., time, m]`` with the gain
    last under average reward."""

    #: A rule's memory, by name.
    memory: dict[str, Array]


class Tracking(NamedTuple):
    """To leading order, ``E[w - w*] = c lag`` and ``E|w - w*|^2 = beta noise + c^2 |lag|^2``.

    Here ``w`` ends with the gain under average reward, and excludes a rule's memory.
    """

    noise: float
    lag: Array


class MeanField:
    """The expected updates ``g(theta, w)`` of the actor and ``h(theta, w)`` of the critic.

    The keywords are those of ``simulate``, including ``rule``. ``ratio`` is ``c = alpha / beta``.

    The critic's state is ``w``, then the gain under average reward, then each memory that the rule updates.
    Results cover all of it, and the argument ``w`` may too. Given the weights alone, the rest has its initial
    value in ``simulate``, or that in ``memory``. ``w=None`` stands for the fixed point ``w*(theta)``.
    """

    def __init__(
        self, mdp: MDP, policy: Softmax, critic: Critic = None, **choices: Unpack[RuleChoices]
    ) -> None:
        self._method = method = Method(mdp, policy, critic, **choices)
        self._K = policy.n_params
        has_closed_form = method.rule is None and method.critic_kind == "state"
        self._field: Field = (
            ClosedFormField(build_td_structure(method)) if has_closed_form else RuleField(method)
        )

    def _validate_theta(self, theta: ArrayLike, batch: bool = True) -> Array:
        theta = self._method.policy.parameters(self._method.mdp, theta)
        return theta if batch else require_single_vector("theta", theta)

    def _validate_state(self, w: ArrayLike | None, memory: Memory, batch: bool = True) -> Array | None:
        if w is None and memory:
            raise ValueError("memory requires w; with w=None, both are at the critic's fixed point.")
        z = None if w is None else self._field.build_state(w, memory)
        return z if z is None or batch else require_single_vector("w", z)

    def _require_dense_size(self, subject: str) -> None:
        require_dense_size(subject, self._K + self._field.state_size)

    def memory(self, w: ArrayLike) -> dict[str, Array]:
        """The part of the critic's whole state, or of ``h``, that belongs to each memory."""
        return self._split_memory(self._field.build_state(w, None))

    def _split_memory(self, z: Array) -> dict[str, Array]:
        return {name: z[..., index] for name, index in self._field.memory_indices.items()}

    @mask_diverged_runs
    def actor(self, theta: ArrayLike, w: ArrayLike | None = None, memory: Memory = None) -> Array:
        """``g(theta, w)``, as ``[..., K]``. Without ``w`` it is the reduced field ``g(theta, w*(theta))``."""
        return self._field.compute_updates(self._validate_theta(theta), self._validate_state(w, memory))[0]

    @mask_diverged_runs
    def critic(self, theta: ArrayLike, w: ArrayLike, memory: Memory = None) -> Array:
        """``h(theta, w)``, which for TD is ``b - M w``."""
        return self._field.compute_updates(self._validate_theta(theta), self._validate_state(w, memory))[1]

    @mask_diverged_runs
    def fixed_point(self, theta: ArrayLike, w: ArrayLike | None = None, memory: Memory = None) -> Array:
        """``w*(theta)``. If it is not unique, the one that the critic reaches from ``w`` (default 0)."""
        return self._field.solve_fixed_point(self._validate_theta(theta), self._field.build_state(w, memory))

    def flow(
        self,
        theta: ArrayLike,
        w: ArrayLike | None = None,
        memory: Memory = None,
        *,
        ratio: float,
        times: ArrayLike,
        box: Box = None,
        **options: Any,
    ) -> Flow:
        """Solve ``theta' = ratio g``, ``w' = h`` from time 0. ODE time is ``sum beta``. ``w`` is required.

        ``box=(low, high)`` projects theta, and ``options`` are those of ``scipy.integrate.solve_ivp``.
        """
        ratio, K, mdp = validate_number("ratio", ratio), self._K, self._method.mdp
        if w is None:
            raise ValueError(
                f"flow needs w, the critic's initial weights: np.zeros({self._method.n_weights}) as in "
                "simulate, or fixed_point(theta)."
            )

        def compute_velocity(x: Array) -> Array:
            g, h = self._field.compute_updates(x[..., :K], x[..., K:])
            return np.concatenate([ratio * g, h], axis=-1)

        start = concatenate_vectors(self._validate_theta(theta), self._field.build_state(w, memory))
        bytes_per_point = 100 * (mdp.n_states**2 + mdp.n_actions * len(mdp.outcomes.reward))
        t, path = self._solve_ode(
            compute_velocity, start, times, box, options, limits.MAX_MEMORY_BYTES // bytes_per_point
        )
        return self._build_flow(t, path[..., :K], path[..., K:])

    def slow_flow(self, theta: ArrayLike, *, times: ArrayLike, box: Box = None, **options: Any) -> Flow:
        """Solve the reduced ODE ``theta' = g(theta, w*(theta))`` from time 0. ODE time is ``sum alpha``."""
        t, path = self._solve_ode(self.actor, self._validate_theta(theta), times, box, options, max_batch=1)
        shape = *path.shape[:-1], self._field.state_size
        require_memory(f"The critic's fixed points at {len(t):,} times", 8 * np.prod(shape, dtype=float))
        z = np.empty(shape)
        for k in range(len(t)):
            z[..., k, :] = self.fixed_point(path[..., k, :])
        return self._build_flow(t, path, z)

    def _solve_ode(
        self,
        field: VectorField,
        start: Array,
        times: ArrayLike,
        box: Box,
        options: SolverOptions,
        max_batch: int,
    ) -> tuple[Array, Array]:
        bounds = np.full((2, start.shape[-1]), [[-np.inf], [np.inf]])
        if box is not None:
            bounds[:, : self._K] = validate_box(box, self._K)
            is_outside = (start < bounds[0]) | (start > bounds[1])
            raise_on_invalid_entry("theta", start, is_outside, "it must start inside box")
        # Small rewards and large features make the parameters small, so atol follows their scales.
        atol = np.minimum(1e-10, 1e-8 * self._compute_scales()[: start.shape[-1]])
        options = {"atol": np.broadcast_to(atol, start.shape).ravel(), **options}
        return solve_ode(field, start, times, bounds, options, max_batch)

    def _compute_scales(self) -> Array:
        field = self._field
        return np.append(field.theta_scales, field.compute_state_scales(np.zeros(field.state_size)))

    def _build_flow(self, t: Array, theta: Array, z: Array) -> Flow:
        flow = Flow(t, theta, z[..., : self._field.structure.n_weights])
        flow.memory = self._split_memory(z)
        return flow

    def is_equilibrium(self, theta: ArrayLike) -> bool:
        """Whether the reduced field has a zero within about 1e-6 of ``theta``'s logits, and no action of a
        visited state has a probability below 1e-20."""
        return self._field.is_equilibrium(self._validate_theta(theta, batch=False))

    def equilibrium(self, theta: ArrayLike) -> Array:
        """A zero of the reduced field, stable or not, by Levenberg-Marquardt from the guess ``theta``."""
        require_dense_size("The search for an equilibrium", self._K)
        guess, scales = self._validate_theta(theta, batch=False), self._field.theta_scales
        residual = partial(self._field.compute_preconditioned_update, guess=guess)
        basis = self._field.structure.score_span.basis

        def estimate_jacobian(x: Array) -> Array:  # MINPACK's own increments are relative, and fail near 0
            return np.atleast_2d(optimize.approx_fprime(x, residual, 1e-7 * scales))

        options = {"factor": 1, "maxiter": 100, "diag": 1 / scales}
        for step_count in (0, 40):
            # After a local minimum of the residual, restart up to ten logits further along the field.
            for _ in range(step_count):
                step = residual(guess)
                guess = guess + scales * step / (4 * abs(step).max() or 1)
            root = optimize.root(
                residual, guess, method="lm", jac=estimate_jacobian, tol=1e-13, options=options
            ).x
            # The search drifts in directions that leave the policy unchanged, so try without them first.
            for candidate in (guess + basis @ (basis.T @ (root - guess)), root):
                if self.is_equilibrium(candidate):
                    return candidate
        raise NoAnswer("No equilibrium was found from this theta. Start from the end of a slow_flow.")

    def _build_rates(self, ratio: float) -> Array:
        return np.repeat([validate_number("ratio", ratio), 1], [self._K, self._field.state_size])

    def jacobian(
        self, theta: ArrayLike, w: ArrayLike | None = None, memory: Memory = None, *, ratio: float = 1
    ) -> Array:
        """``L``, the exact Jacobian of ``(ratio g, h)`` in ``(theta, w)``."""
        self._require_dense_size("The Jacobian")
        theta, z = self._validate_theta(theta, batch=False), self._validate_state(w, memory, batch=False)
        return self._build_rates(ratio)[:, None] * self._field.compute_jacobian(theta, z)

    def _linearise_field(self, theta: ArrayLike) -> Linearisation:
        self._require_dense_size("The Jacobian")
        return self._field.linearise(self._validate_theta(theta, batch=False))

    def slow_jacobian(self, theta: ArrayLike) -> Array:
        """The Jacobian ``[K, K]`` of the reduced field: ``dg/dtheta + dg/dw dw*/dtheta``."""
        return self._linearise_field(theta).reduced_jacobian

    def _linearise_at_equilibrium(self, theta: ArrayLike) -> Linearisation:
        if not self.is_equilibrium(theta):
            raise NoAnswer("theta is no interior equilibrium of the reduced ODE; see equilibrium().")
        return self._linearise_field(theta)

    def _build_pencil(self, theta: ArrayLike) -> Pencil:
        """``L = L0 + ratio L1``, modulo the directions along which the equilibria form a continuum."""
        local, structure = self._linearise_at_equilibrium(theta), self._field.structure
        pencil = Pencil(*local[:4], local.sensitivity, self.actor(theta), self._compute_scales())
        if pencil.is_flat.any():
            # A direction that only rare state-action pairs determine would look flat beside frequent ones.
            model = FixedPolicyModel(structure, theta)
            differences = structure.compute_feature_differences(model.pi.argmax(axis=-1))[pencil.is_flat]
            weights = np.where(
                (differences != 0) & structure.updated_pairs.ravel(), model.pair_weights.ravel(), np.nan
            )
            if np.any(np.fmax.reduce(weights, axis=1) > 1e5 * np.fmin.reduce(weights, axis=1)):
                raise NoAnswer(
                    "The reduced field is flat in a direction, or only rarely visited states determine it; "
                    "float64 cannot tell which. Give those states their own policy parameters."
                )
        return pencil

    def eigenvalues(self, theta: ArrayLike, ratio: ArrayLike) -> NDArray[np.complex128]:
        """The eigenvalues ``[..., n]`` of ``L`` at the equilibrium ``theta`` for each ``ratio[...]``, by
        increasing real part. Those that are 0 at every ratio are omitted."""
        ratio = to_finite_array("ratio", ratio)
        raise_on_invalid_entry("ratio", ratio, ratio < 0, "a ratio of step sizes cannot be negative")
        pencil = self._build_pencil(theta)
        eigenvalues = [compute_eigenvalues(pencil.L0 + c * pencil.L1) for c in ratio.flat]
        return np.array(eigenvalues, complex).reshape(*ratio.shape, len(pencil.L0))

    def critical_ratio(self, theta: ArrayLike) -> float:
        """The least ``alpha / beta`` above which the equilibrium ``theta`` of the coupled ODE is linearly
        unstable: ``inf`` if there is none, and 0 if it is unstable however small the ratio."""
        return self._build_pencil(theta).find_critical_ratio()

    def long_run_covariance(
        self, theta: ArrayLike, w: ArrayLike | None = None, memory: Memory = None, *, lags: bool = True
    ) -> Array:
        """``Gamma``, the limit of ``Cov(sum of n updates) / n`` with ``(theta, w)`` fixed.

        With ``lags=False`` it is the covariance of one update.
        """
        self._require_dense_size("The long-run covariance")
        theta, z = self._validate_theta(theta, batch=False), self._validate_state(w, memory, batch=False)
        return self._field.compute_covariance(theta, z, lags)

    def stationary_covariance(self, theta: ArrayLike, ratio: float) -> Array:
        """``Sigma`` with ``L Sigma + Sigma L^T + C Gamma C = 0``, where ``C`` is ``ratio`` on theta and 1 on
        ``w``. About a stable equilibrium, ``Cov(theta, w) = beta Sigma`` to leading order."""
        local, rates = self._linearise_at_equilibrium(theta), self._build_rates(ratio)
        return solve_stationary_covariance(
            rates[:, None] * local.jacobian,
            self.long_run_covariance(theta) * np.outer(rates, rates),
            local.actor_subspace.compute_direct_sum(local.critic_subspace),
            f"At ratio {ratio:g} the equilibrium",
        )

    def tracking(self, theta: ArrayLike) -> Tracking:
        """The error of ``w`` while the actor passes ``theta``: ``noise = tr Sigma_w``, where
        ``M Sigma_w + Sigma_w M^T = Gamma_ww``, and ``lag = -M^-1 (dw*/dtheta) g``."""
        local, K, m = self._linearise_field(theta), self._K, self._field.structure.n_weights
        Gamma = self.long_run_covariance(theta)[K:, K:]
        Sigma = solve_stationary_covariance(
            local.jacobian[K:, K:], Gamma, local.critic_subspace, "The critic"
        )
        lag = -local.critic_inverse @ local.sensitivity @ self.actor(theta)
        return Tracking(float(np.trace(Sigma[:m, :m])), lag[:m])
