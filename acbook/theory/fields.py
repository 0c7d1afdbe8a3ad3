"""The interface that ``MeanField`` needs from a method, and its closed form for the built-in TD rule.

``z`` is the critic's state: its weights, the gain if there is one, and each memory that the rule updates.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from acbook._numerics.subspace import Subspace, compute_row_scales
from acbook.models.validation import Array, broadcast_batch_shapes
from acbook.theory.noise import TransitionDistribution, compute_td_updates
from acbook.theory.policy_derivatives import PolicyDerivatives
from acbook.theory.structure import MethodStructure
from acbook.theory.td_solver import TDSolver

Memory = Mapping[str, ArrayLike] | None


def concatenate_vectors(*vectors: Array) -> Array:
    """Concatenate along the last axis, and broadcast the batch axes."""
    if all(x.shape[:-1] == vectors[0].shape[:-1] for x in vectors):
        return np.concatenate(vectors, axis=-1)
    batch = broadcast_batch_shapes(*vectors)
    return np.concatenate([np.broadcast_to(x, (*batch, x.shape[-1])) for x in vectors], axis=-1)


class Linearisation(NamedTuple):
    """A field near ``(theta, w*(theta))``."""

    #: Of ``(g, h)`` in ``(theta, z)``.
    jacobian: Array
    #: An estimate ``[K]`` of the rounding error in ``g``.
    actor_error: Array
    #: The directions in which theta can move, and those in which ``z`` can.
    actor_subspace: Subspace
    critic_subspace: Subspace
    #: ``(-dh/dz)^-1`` on ``critic_subspace``.
    critic_inverse: Array
    #: ``dw*/dtheta = (-dh/dz)^-1 dh/dtheta``.
    sensitivity: Array

    @property
    def reduced_jacobian(self) -> Array:
        """``dg/dtheta + dg/dz dw*/dtheta``."""
        K = len(self.actor_error)
        return self.jacobian[:K, :K] + self.jacobian[:K, K:] @ self.sensitivity


class Field(ABC):
    """A method's expected updates. ``z=None`` stands for the critic's fixed point."""

    def __init__(self, structure: MethodStructure) -> None:
        self.structure, self.n_params, self.state_size = (
            structure,
            structure.policy.n_params,
            structure.n_weights,
        )
        #: The index of each memory in ``z``.
        self.memory_indices: dict[str, int | slice] = {}

    @cached_property
    def theta_scales(self) -> Array:
        """The change in each parameter that moves the logits of a state apart by at most 1."""
        features, mdp = self.structure.policy.features, self.structure.mdp
        if features is None:
            return np.ones(self.n_params)
        first = features[np.arange(mdp.n_states), mdp.available.argmax(axis=1), None]
        ranges = np.ptp(np.where(mdp.available[..., None], features, first)[self.structure.reachable], axis=1)
        return 1 / compute_row_scales(ranges.T)[:, 0]

    @cached_property
    def _feature_scales(self) -> Array:
        """The largest feature of each entry of ``z``. A memory with the length of ``w`` has its features."""
        structure, m, scales = self.structure, self.structure.method.n_weights, np.ones(self.state_size)
        weight_scales = 1 / self.theta_scales if structure.method.compatible else np.ones(m)
        if structure.phi is not None:
            weight_scales = compute_row_scales(structure.phi[structure.reachable].reshape(-1, m).T)[:, 0]
        for index in (slice(0, m), *self.memory_indices.values()):
            if scales[index].shape == (m,):
                scales[index] = weight_scales
        return scales

    def compute_state_scales(self, z: Array) -> Array:
        """Return the scale of each entry of ``z``, from the scales of the values and the features."""
        values = abs(z * self._feature_scales)[: self.structure.method.n_weights]
        value_scale = max(abs(self.structure.transitions.reward).max(), values.max()) or 1.0
        return np.maximum(value_scale / self._feature_scales, abs(z))

    @abstractmethod
    def build_state(self, w: ArrayLike | None, memory: Memory) -> Array:
        """``z[..., :]``. What is not given has its initial value in ``simulate``."""

    @abstractmethod
    def compute_updates(self, theta: Array, z: Array | None) -> tuple[Array, Array]:
        """``g`` and ``h``."""

    @abstractmethod
    def solve_fixed_point(self, theta: Array, start: Array) -> Array: ...

    @abstractmethod
    def compute_preconditioned_update(self, theta: Array, guess: Array) -> Array:
        """The reduced field, rescaled so that it does not vanish as the policy saturates.

        The search for the critic's fixed point may start from that of the nearby theta ``guess``.
        """

    @abstractmethod
    def is_equilibrium(self, theta: Array) -> bool: ...

    @abstractmethod
    def compute_jacobian(self, theta: Array, z: Array | None) -> Array: ...

    @abstractmethod
    def linearise(self, theta: Array) -> Linearisation: ...

    @abstractmethod
    def compute_covariance(self, theta: Array, z: Array | None, lags: bool) -> Array: ...


class ClosedFormField(Field):
    """The built-in rule with a state-value critic. It shares no formula with ``acbook.rules``."""

    def build_state(self, w: ArrayLike | None, memory: Memory) -> Array:
        if memory:
            raise ValueError(
                f"memory requires a MeanField with rule=...; got keys {list(memory)} and no rule."
            )
        return self.structure.build_initial_weights(w)

    def _to_argument(self, z: Array | None) -> Array | None:
        """``z`` as the argument ``w``, which omits the gain if the keyword ``gain`` gives it."""
        return z if z is None or self.structure.method.gain is None else z[..., :-1]

    def compute_updates(self, theta: Array, z: Array | None) -> tuple[Array, Array]:
        model = TDSolver(self.structure, theta)
        errors, v = self._compute_errors_and_values(model, z)
        return model.compute_actor_update(errors, v), model.compute_critic_update(errors, v)

    def _compute_errors_and_values(self, model: TDSolver, z: Array | None) -> tuple[Array, Array | None]:
        if z is None:
            return model.compute_errors_and_values(None)
        broadcast_batch_shapes(model.theta, z)
        return self.structure.rewards + self.structure.compute_mean_bootstrap_terms(
            z
        ), self.structure.compute_values(z)

    def solve_fixed_point(self, theta: Array, start: Array) -> Array:
        return TDSolver(self.structure, theta).solve_fixed_point(self._to_argument(start))

    def compute_preconditioned_update(self, theta: Array, guess: Array) -> Array:
        model = TDSolver(self.structure, theta)
        advantages = model.estimate_advantages(*model.compute_errors_and_values(None))
        ratios = model.pi_corrected / np.where(model.pi > 0, model.pi, 1)
        return model.fit_compatible_weights(advantages * ratios) / self.theta_scales

    def is_equilibrium(self, theta: Array) -> bool:
        return TDSolver(self.structure, theta).is_equilibrium()

    def _differentiate_updates(self, model: TDSolver, z: Array | None) -> tuple[Array, Array]:
        """The Jacobian, and the derivative ``[K, S]`` of the weighted TD errors that ``h`` sums."""
        structure, method, identity = self.structure, model.method, self.structure.unit_weights
        (errors, v), d = self._compute_errors_and_values(model, z), PolicyDerivatives(model)
        # Given the state and the action, the TD errors do not depend on theta.
        x, last = (errors, np.zeros(1)), (model.compute_final_errors(errors, v), np.zeros(1))
        actor_terms = d.differentiate_trace_sums(x, last, method.actor_trace, for_actor=True)
        d_errors = d.differentiate_trace_sums(x, last, method.critic_trace, for_actor=False)[1].sum(axis=-1)
        g_theta, h_theta = d.differentiate_score_sum(*actor_terms), structure.sum_critic_features(d_errors)
        bootstrap_terms = structure.compute_mean_bootstrap_terms(identity)
        g_z = model.compute_actor_update(bootstrap_terms, structure.compute_values(identity))
        return np.block([[g_theta.T, g_z.T], [h_theta.T, -model.system[0]]]), d_errors

    def compute_jacobian(self, theta: Array, z: Array | None) -> Array:
        return self._differentiate_updates(TDSolver(self.structure, theta), z)[0]

    def linearise(self, theta: Array) -> Linearisation:
        structure, model = self.structure, TDSolver(self.structure, theta)
        (jacobian, d_errors), weights = self._differentiate_updates(model, None), model.critic_weights
        critic_subspace = Subspace.from_columns(structure.update_features[:, structure.updated])
        error = model.actor_update_error
        if structure.policy.features is None:  # the estimate omits each state's most probable action
            error = error.reshape(model.pi.shape).sum(axis=1).repeat(model.mdp.n_actions)
        return Linearisation(
            jacobian,
            error,
            Subspace.from_columns(model.feature_differences[:, structure.updated_pairs.ravel()]),
            critic_subspace.prefer_small_rows(model.system[0]),
            model.inverse,
            # Summing over the states first, as in dh/dtheta, would round away the rare ones.
            model.equations.solve(d_errors / np.where(weights > 0, weights, 1)).T,
        )

    def compute_covariance(self, theta: Array, z: Array | None, lags: bool) -> Array:
        model = TDSolver(self.structure, theta)
        distribution = TransitionDistribution(model)
        updates = compute_td_updates(model, distribution, self._to_argument(z), actor=True)
        return distribution.compute_covariance(updates, lags)
