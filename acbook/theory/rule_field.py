"""The mean field of a rule that depends on one transition: a finite sum over the model's transitions."""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from acbook._compiler.first_order import FirstOrderRule
from acbook._numerics.least_squares import EPS, TOLERANCE
from acbook._numerics.roots import WeightedSum, is_near_root
from acbook._numerics.subspace import Subspace
from acbook.models.method import Method
from acbook.models.validation import Array, NoAnswer, require_memory, to_finite_array
from acbook.theory.fields import Field, Linearisation, Memory, concatenate_vectors
from acbook.theory.fixed_policy import FixedPolicyModel
from acbook.theory.policy_derivatives import PolicyDerivatives
from acbook.theory.rule_transitions import ActionValueTrace, RuleTransitions
from acbook.theory.structure import MethodStructure
from acbook.theory.td_solver import EQUILIBRIUM_RADIUS, TDSolver


def _require_finite_update(x: Array) -> Array:
    if not np.isfinite(x).all():
        raise NoAnswer("The rule's expected update is not finite here. Does it overflow, or divide by 0?")
    return x


class RuleField(Field):
    """A user's rule, or a built-in rule with an action-value critic."""

    def __init__(self, method: Method) -> None:
        super().__init__(structure := MethodStructure(method))
        self._trace = ActionValueTrace(structure)
        one_step = copy.copy(method)
        one_step.critic_trace, one_step.compatible = (
            0,
            method.compatible and replace(method.compatible, target="td"),
        )
        self._rule = FirstOrderRule(one_step)
        self._transitions = RuleTransitions(structure, self._rule.accessed_fields if method.rule else ())
        self._rule.transitions = {f"transition.{name}": x for name, x in self._transitions.columns.items()}
        self.state_size = method.n_weights
        for name, x in self._rule.memory.items():
            self.memory_indices[name] = (
                slice(self.state_size, self.state_size + x.size) if x.ndim else self.state_size
            )
            self.state_size += x.size
        self._cached_theta = self._cached_fixed_point = np.empty(0)
        self._probe_memory()

    def _probe_memory(self) -> None:
        """Refuse most rules without a mean field early. A decay of a memory shows only away from 0."""
        z, m = self.build_state(None, None).reshape(-1, self.state_size)[0], self.structure.method.n_weights
        offset = 1e-4 * (abs(self._transitions.columns["reward"]).max() or 1) * (np.arange(len(z)) >= m)
        above, below = (np.append(np.zeros(self.n_params), x)[None] for x in (z + offset, z - offset))
        try:
            self._rule.sum_updates(above, np.ones((1, self._transitions.count)))
        except NoAnswer:  # a projection moves a memory on one side only
            self._rule.sum_updates(below, np.ones((1, self._transitions.count)))

    def build_state(self, w: ArrayLike | None, memory: Memory) -> Array:
        method, values = self.structure.method, dict(self._rule.memory)
        w = np.zeros(method.n_weights) if w is None else np.atleast_1d(to_finite_array("w", w))
        if w.shape[-1] == self.state_size > method.n_weights + method.average:
            values = {name: w[..., index] for name, index in self.memory_indices.items()}
            w = w[..., : method.n_weights]
        else:
            w, gain = method.validate_weights(w)
            values |= {} if gain is None else {"gain": gain}
        for name, x in (memory or {}).items():
            if name not in values:
                raise ValueError(
                    f"memory has {name!r}, but the rule updates only {', '.join(['w', *values])}."
                )
            values[name], shape = to_finite_array(f"memory[{name!r}]", x), self._rule.memory[name].shape
            if shape and values[name].shape[-1:] != shape:
                raise ValueError(f"memory[{name!r}] must have shape (..., {shape[0]}); got {np.shape(x)}.")
        return concatenate_vectors(
            w, *(x if self._rule.memory[name].ndim else x[..., None] for name, x in values.items())
        )

    def _sum_by_timescale(self, compute_sums: Callable[[bool], Array]) -> Array:
        """Join ``compute_sums(for_actor)``, where discounted episodes weight the actor differently."""
        sums = compute_sums(False)
        if self._transitions.actor_discount < 1:
            sums[..., : self.n_params] = compute_sums(True)[..., : self.n_params]
        return sums

    def compute_updates(self, theta: Array, z: Array | None) -> tuple[Array, Array]:
        z = self._get_fixed_point(theta) if z is None else z
        model, points = FixedPolicyModel(self.structure, theta), concatenate_vectors(theta, z)

        def sum_updates(for_actor: bool) -> Array:
            weights = self._transitions.compute_weights(model, for_actor)
            if theta.ndim > 1:
                require_memory("This batch", 8 * points[..., 0].size * weights.shape[-1])
                weights = np.broadcast_to(weights, (*points.shape[:-1], weights.shape[-1]))
            return self._rule.sum_updates(
                points.reshape(-1, points.shape[-1]), weights.reshape(-1, weights.shape[-1])
            )

        sums = _require_finite_update(self._sum_by_timescale(sum_updates)).reshape(points.shape)
        return sums[..., : self.n_params], sums[..., self.n_params :] + self._trace.compute_update(model, z)

    def _build_critic_ode(self, theta: Array) -> WeightedSum:
        """``h`` at one theta. The trace's part of it is one more term, of weight 1."""
        model, K = FixedPolicyModel(self.structure, theta), self.n_params

        def sum_terms(z: Array, weights: Array) -> Array:
            sums = self._rule.sum_updates(np.append(theta, z)[None], weights[:, :-1])
            return sums[:, K:] + weights[:, -1:] * self._trace.compute_update(model, z)

        def sum_derivatives(z: Array, weights: Array, directions: Array) -> Array:
            padded = concatenate_vectors(np.zeros(K), directions)
            sums = self._rule.sum_derivatives(np.append(theta, z), weights[:, :-1], padded, critic_only=True)
            return sums[:, K:] + weights[:, -1:] * self._trace.compute_update(
                model, directions, with_rewards=False
            )

        weights = np.append(self._transitions.compute_weights(model, for_actor=False), 1)
        return WeightedSum(weights, sum_terms, sum_derivatives, self.compute_state_scales)

    def solve_fixed_point(self, theta: Array, start: Array) -> Array:
        points, K = concatenate_vectors(theta, start), self.n_params
        roots = np.empty((*points.shape[:-1], self.state_size))
        for index in np.ndindex(points.shape[:-1]):
            ode, z = self._build_critic_ode(points[index][:K]), points[index][K:]
            _require_finite_update(ode(z))
            try:
                with np.errstate(all="ignore"):
                    roots[index] = (
                        ode.find_affine_root(z)
                        if self._rule.has_affine_critic
                        else ode.find_nonlinear_root(z)
                    )
            except NoAnswer as error:
                raise NoAnswer(
                    f"{self._describe_drift(ode, z) or error} See flow(theta, w, ratio=..., times=...)."
                ) from None
        return roots

    def _describe_drift(self, ode: WeightedSum, z: Array) -> str:
        """Name a variable whose expected update at ``z`` is not 0 and does not depend on ``z``."""
        rounding_error = ode.estimate_rounding_error(z)
        sensitivity = ode.estimate_sensitivity(z, ode.compute_scales(z))
        drifts = np.append(
            np.zeros(self.n_params, bool), (sensitivity == 0) & (abs(ode(z)) > 100 * rounding_error)
        )
        for name, index in self._rule.slices.items():
            if drifts[index].any():
                return (
                    f"No fixed point was found with theta fixed. The expected update of p.{name} is not 0 at "
                    "the start, and its derivative in w and the memory is 0. If only theta can make it 0, "
                    "as with a tuned temperature, the rule has no reduced ODE."
                )
        return ""

    def _get_fixed_point(self, theta: Array) -> Array:
        """The fixed point from the initial state, if float64 can form its TD errors. The last is cached."""
        if np.array_equal(theta, self._cached_theta):
            return self._cached_fixed_point
        z, method = self.solve_fixed_point(theta, self.build_state(None, None)), self.structure.method
        w, rewards = abs(z[..., : method.n_weights]), self._transitions.columns["reward"]
        values = (
            w
            if method.phi is None
            else w @ abs(method.phi[self.structure.reachable].reshape(-1, w.shape[-1])).T
        )
        reward_range = np.ptp(rewards) or abs(rewards[0]) or np.inf
        if not method.compatible and EPS * values.max(initial=0) > TOLERANCE * reward_range:
            raise NoAnswer(
                "The critic's values are so large that float64 loses their differences. Subtract a constant "
                "from the rewards, or lower gamma."
            )
        self._cached_theta, self._cached_fixed_point = theta.copy(), z
        return z

    def compute_preconditioned_update(self, theta: Array, guess: Array) -> Array:
        model = FixedPolicyModel(self.structure, theta)
        fisher = np.einsum("s,sa,sak->k", model.discounted_distribution, model.pi, model.psi**2)
        z = self.solve_fixed_point(theta, self._get_fixed_point(guess))
        return self.compute_updates(theta, z)[0] / self.theta_scales / np.where(fisher > 0, fisher, 1)

    def _build_joint_sum(self, model: FixedPolicyModel, for_actor: bool = True) -> WeightedSum:
        """The rule's ``(g, h)`` as a function of ``(theta, z)``, with the weights of ``model`` held fixed."""
        return WeightedSum(
            self._transitions.compute_weights(model, for_actor),
            lambda point, weights: self._rule.sum_updates(point[None], weights),
            self._rule.sum_derivatives,
            lambda point: np.append(self.theta_scales, self.compute_state_scales(point[self.n_params :])),
        )

    def _estimate_actor_error(self, model: FixedPolicyModel) -> Array:
        point = np.append(model.theta, self._get_fixed_point(model.theta))
        return np.nan_to_num(self._build_joint_sum(model).estimate_rounding_error(point)[: self.n_params])

    def is_equilibrium(self, theta: Array) -> bool:
        structure, model = self.structure, TDSolver(self.structure, theta)
        if model.pi[structure.updated_pairs].min() < 1e-20:
            return False
        z, error, is_resolved = self._get_fixed_point(theta), 20 * self._estimate_actor_error(model), True
        W = np.empty((0, len(theta)))
        if (
            structure.policy.features is not None
        ):  # combinations of entries that isolate rarely visited states
            weights = model.compute_positive_pair_weights(model.actor_weights)
            U, W = structure.score_span.compute_conditioned_basis(weights, model.feature_differences)
            magnitudes = abs(W) @ abs(model.feature_differences) @ weights
            is_resolved = bool(np.all(magnitudes < 1e9 * abs(U) @ weights))

        def compute_residual(x: Array) -> Array:
            g = self.compute_updates(x, self.solve_fixed_point(x, z))[0]
            return np.append(g, W @ g)

        offsets = (
            np.random.default_rng(0).uniform(-EQUILIBRIUM_RADIUS, EQUILIBRIUM_RADIUS, (3, len(theta)))
            * self.theta_scales
        )
        is_root = is_near_root(compute_residual, theta, offsets, np.append(error, abs(W) @ error))
        if is_root and not is_resolved:
            raise NoAnswer(
                "Some combination of the policy's parameters affects only states so rarely visited that its "
                "expected update is lost in float64. Give those states policy parameters of their own."
            )
        return is_root

    def _find_differentiable_point(self, joint: WeightedSum, point: Array) -> Array:
        """``point``, or a neighbour if a branch condition is tied there without causing a kink or a jump."""
        scales = joint.compute_scales(point)
        direction, *offsets = np.random.default_rng(0).uniform(-1, 1, (3, len(point))) * scales
        if not self._rule.has_ties(point, 1e-11 * np.array(offsets)):
            return point
        # At a discontinuity of the value or the derivative, its variation does not shrink with the radius.
        near, far = (
            np.array(
                [
                    (joint(x), joint.sum_derivatives(x, joint.weights[None], direction[None])[0])
                    for x in point + radius * np.vstack([offsets, np.negative(offsets)])
                ]
            )
            for radius in (1e-11, 1e-9)
        )
        noise = 10 * joint.estimate_rounding_error(point) + 1e-13 * joint.estimate_sensitivity(point, scales)
        if not np.all(np.ptp(near, axis=0) <= np.ptp(far, axis=0) / 10 + noise):
            raise NoAnswer(
                "The rule's expected update has a kink or a jump at this point, where a comparison, a bound "
                "or a square root is tied. Move that bound, or compare actor and critic on its two sides."
            )
        return point + 1e-11 * offsets[0]

    def compute_jacobian(self, theta: Array, z: Array | None) -> Array:
        z, K = self._get_fixed_point(theta) if z is None else z, self.n_params
        model, point = FixedPolicyModel(self.structure, theta), np.append(theta, z)
        derivatives = PolicyDerivatives(model)

        def differentiate_sums(for_actor: bool) -> Array:
            """The product rule: the terms change, and so do their weights."""
            joint = self._build_joint_sum(model, for_actor)
            _require_finite_update(joint(point))
            columns = joint.compute_jacobian(self._find_differentiable_point(joint, point)).T
            columns[:K] += joint.sum_terms(
                point, self._transitions.differentiate_weights(model, derivatives, for_actor)
            )
            return columns

        jacobian = _require_finite_update(self._sum_by_timescale(differentiate_sums)).T
        jacobian[K:] += self._trace.compute_jacobian(model, derivatives, z)
        return jacobian

    def linearise(self, theta: Array) -> Linearisation:
        z, K, model = self._get_fixed_point(theta), self.n_params, FixedPolicyModel(self.structure, theta)
        jacobian, joint, point = (
            self.compute_jacobian(theta, z),
            self._build_joint_sum(model),
            np.append(theta, z),
        )
        inverse, critic_subspace = self._build_critic_ode(theta).invert_jacobian(z, jacobian[K:, K:])
        # Random combinations of the transitions' updates and derivatives span the directions of theta.
        require_memory("The rule's Jacobian", 24 * (K + 8) * self._transitions.count)
        rng = np.random.default_rng(0)
        weights = rng.normal(size=(K + 8, self._transitions.count))
        directions = rng.normal(size=(K + 8, len(point))) * joint.compute_scales(point)
        samples = np.vstack(
            [joint.sum_terms(point, weights), joint.sum_derivatives(point, weights, directions)]
        )
        actor_subspace = Subspace.from_columns(samples[:, :K].T)
        error, sensitivity = self._estimate_actor_error(model), inverse @ jacobian[K:, :K]
        return Linearisation(jacobian, error, actor_subspace, critic_subspace, inverse, sensitivity)

    def compute_covariance(self, theta: Array, z: Array | None, lags: bool) -> Array:
        if self._trace.lam:
            raise ValueError("The noise of the updates is supported only without traces or returns.")
        distribution = self._transitions.build_distribution(FixedPolicyModel(self.structure, theta))
        updates = self._rule.compute_updates(
            np.append(theta, self._get_fixed_point(theta) if z is None else z)
        )
        return distribution.compute_covariance(_require_finite_update(updates), lags)
