"""Solve a :class:`TDSystem` to six digits, by iterative refinement with error estimates, or refuse."""

from functools import cached_property
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from acbook._numerics.extended_precision import to_floats
from acbook._numerics.least_squares import (
    EPS,
    TINY,
    TOLERANCE,
    Equations,
    Span,
    restrict_to_support,
    solve_least_squares,
)
from acbook._numerics.roots import is_near_root
from acbook.models import MDP, Softmax
from acbook.models.choices import Choices, Critic
from acbook.models.method import Method
from acbook.models.softmax import mark_most_probable_action, sum_over_actions
from acbook.models.validation import Array, Mask, NoAnswer, broadcast_batch_shapes
from acbook.theory.fixed_policy import flatten_pairs
from acbook.theory.structure import append_gain, build_td_structure
from acbook.theory.td import TDSystem
from acbook.theory.td_errors import TDErrors

MAX_REFINEMENTS = 4
EQUILIBRIUM_RADIUS = 1e-6  # the largest distance, in logits, from an equilibrium to a zero of the field

_is_float = np.vectorize(lambda x: isinstance(x, float))  # as opposed to a solver's decimal


class TDSolver(TDSystem):
    """The true values, the critic's fixed point and least-squares fits. ``w=None`` is the fixed point."""

    # The true values

    def _solve_values(self, pi: Array, reward: Array) -> tuple[np.ndarray, Array | float]:
        """The values of ``reward[..., S]``, and its gain ``[..., 1]``, which is 0 under discounting.

        At a very long horizon the values are decimals. Under average reward they are up to a constant.
        """
        if not self.structure.average:
            return self.get_resolvent_solver(pi, self.gamma).solve_extended_precision(reward), 0.0
        h = self.get_unichain_solver(pi).solve_extended_precision(reward.reshape(1, -1, self.mdp.n_states))
        return h.reshape(reward.shape), np.vecdot(self.compute_stationary_distribution(pi), reward)[..., None]

    @cached_property
    def true_values(self) -> tuple[np.ndarray, Array | float]:
        """The values and the gain of ``pi``, before refinement."""
        return self._solve_values(self.pi, np.vecdot(self.pi, self.structure.rewards))

    def _refine_values(self, pi: Array, v: np.ndarray, gain: Array | float, states: Mask) -> TDErrors:
        """The TD errors of values that, in ``states``, are those of ``pi`` up to rounding."""
        errors = TDErrors(self.structure, v, gain)
        for iteration in range(1, MAX_REFINEMENTS + 1):
            residual = np.vecdot(pi, errors.mean) * states
            float_part = v if v.dtype != object else to_floats(np.where(_is_float(v), v, 0.0))
            errors.set_rounding(EPS * abs(float_part) + abs(residual))
            if iteration == MAX_REFINEMENTS or self._is_within(1e-12, errors.rounding, errors.size, True):
                break
            v, gain = self._solve_values(pi, residual)
            v = v * (states | self.mdp.is_terminal)
            errors.add_correction(v, gain)
        return errors

    @cached_property
    def _true_errors(self) -> TDErrors:
        return self._refine_values(self.pi, *self.true_values, self.structure.reachable)

    @cached_property
    def v(self) -> Array:
        """``v_pi``, or ``h_pi`` under average reward."""
        v = self._true_errors.values
        if self.structure.average:
            v -= np.vecdot(self.compute_stationary_distribution(self.pi), v)[..., None]
        return v * self.structure.reachable

    @cached_property
    def advantage(self) -> TDErrors:
        """The TD errors of the true values, whose mean given (s, a) is ``A_pi``."""
        self.require_accuracy(self._true_errors.rounding, self._true_errors.size)
        return self._true_errors

    # The critic's fixed point

    @cached_property
    def equations(self) -> Equations:
        """``M w = b``, in well-conditioned coordinates."""
        return self._build_equations(self.structure.critic_span)

    def _build_equations(self, span: Span) -> Equations:
        self.require_accurate_times()
        values, gain = self.structure.compute_values, self.structure.get_gain
        return Equations(span, self.critic_weights, lambda w: self.apply_td_operator(values(w), gain(w)))

    def require_nonsingular_matrix(self) -> None:
        """Refuse an ``M`` that is numerically singular on the subspace of the critic's updates."""
        v = abs(self.equations.U).sum(axis=-2)
        magnitude = 2 * v - self.apply_td_operator(v, 0.0)  # the sum of the operator's two terms
        self.equations.require_accuracy(self.equations.W.sum(axis=-2), np.zeros_like(v), magnitude)

    @property
    def inverse(self) -> Array:
        """The inverse ``[..., m, m]`` of ``M`` on that subspace."""
        self.require_nonsingular_matrix()
        return self.equations.response @ self.equations.W

    def solve_fixed_point(self, initial_w: ArrayLike | None) -> Array:
        """The critic's fixed point in the affine subspace that it can reach from ``initial_w``."""
        structure, w = self.structure, self.structure.build_initial_weights(initial_w)
        if structure.phi is not None or not structure.is_closed:
            return self._solve_linear_critic(self.equations, w, everywhere=True)[0]
        v, gain = self._solve_values(self.pi_corrected, self.average_over_actions(structure.rewards))
        v = to_floats(v)
        if not structure.average:
            return np.where(structure.updated, v, w)
        # The sum of the values and the gain change in a fixed proportion, which determines the constant.
        total_change = ((v - w[..., :-1]) * structure.updated).sum(axis=-1, keepdims=True)
        excess = total_change - (gain - w[..., -1:]) / structure.gain_feature
        v = np.where(structure.updated, v - excess / structure.updated.sum(), w[..., :-1])
        return append_gain(v, np.squeeze(gain, -1))

    def _solve_linear_critic(
        self, equations: Equations, w: Array, everywhere: bool
    ) -> tuple[Array, TDErrors]:
        """The fixed point, by iterative refinement from ``w``, and its TD errors."""
        structure = self.structure
        initial_errors = structure.rewards + structure.compute_mean_bootstrap_terms(w)
        w = w + equations.solve(self.compute_return_errors(initial_errors, structure.compute_values(w)))
        errors = TDErrors(structure, structure.compute_values(w), structure.get_gain(w))
        for iteration in range(1, MAX_REFINEMENTS + 1):
            residual = self.compute_return_errors(errors.mean, errors.values)
            step = equations.solve(residual)
            remainder = abs(structure.compute_mean_bootstrap_terms(step))
            if iteration == MAX_REFINEMENTS or np.all(
                remainder * structure.updated_pairs <= 1e-13 * errors.size
            ):
                break
            w = w + step
            errors.add_correction(structure.compute_values(step), structure.get_gain(step))
        magnitude = self.compute_return_errors(abs(structure.rewards) + errors.size, -abs(errors.values))
        equations.require_accuracy(w, residual, magnitude, everywhere)
        phi = abs(structure.update_features)
        is_rounded = (phi.sum(axis=0) != 1) | (phi.max(axis=0) != 1)  # one-hot features give exact values
        errors.set_rounding(EPS * abs(w) @ phi * is_rounded)
        errors.rounding += remainder
        return w, errors

    @cached_property
    def is_exact(self) -> bool:
        """Whether the critic's fixed point is ``v_pi`` in every reachable state, or ``h_pi + constant``."""
        structure = self.structure
        if self.pi_corrected is not self.pi or not np.array_equal(structure.updated, structure.reachable):
            return False
        has_full_rank = structure.phi is None or structure.critic_span.rank == structure.reachable.sum()
        return structure.is_closed and has_full_rank

    @cached_property
    def _unchecked_fixed_point_errors(self) -> TDErrors:
        structure = self.structure
        if self.is_exact:
            return self._true_errors
        if structure.phi is None and structure.is_closed:
            w = self.solve_fixed_point(None)
            v, gain = structure.compute_values(w), structure.get_gain(w)
            return self._refine_values(self.pi_corrected, v, gain, structure.updated)
        if structure.average and np.array_equal(structure.updated, structure.reachable):
            # A large constant feature adds so much to every value that their differences would be lost.
            # Normalised features give another fixed point with the same TD errors.
            equations = self._build_equations(Span(structure.update_features, structure.updated, True))
        else:
            equations = self.equations
        return self._solve_linear_critic(equations, structure.build_initial_weights(None), False)[1]

    @cached_property
    def fixed_point_errors(self) -> TDErrors:
        """The TD errors at the critic's fixed point."""
        errors = self._unchecked_fixed_point_errors
        self.require_accuracy(errors.rounding, errors.size)
        return errors

    # Quantities at given weights, or at the fixed point

    def _validate_weights(self, w: ArrayLike) -> Array:
        w = self.structure.build_initial_weights(w)
        broadcast_batch_shapes(self.theta, w)
        return w

    def compute_values(self, w: ArrayLike | None) -> Array:
        """``Phi w``. Under average reward, those of the fixed point are up to a constant."""
        if w is not None:
            return self.structure.compute_values(self._validate_weights(w))
        return self.v if self.is_exact else self._unchecked_fixed_point_errors.values

    def compute_mean_td_errors(self, w: ArrayLike | None) -> Array:
        """``E[delta | s, a]``."""
        if w is None:
            return self.fixed_point_errors.mean
        return self.structure.rewards + self.structure.compute_mean_bootstrap_terms(self._validate_weights(w))

    def compute_td_errors(self, w: ArrayLike | None) -> TDErrors:
        """The TD error of every transition."""
        if w is None:
            return self.fixed_point_errors
        w = self._validate_weights(w)
        return TDErrors(self.structure, self.structure.compute_values(w), self.structure.get_gain(w))

    def compute_errors_and_values(self, w: ArrayLike | None) -> tuple[Array, Array | None]:
        """The arguments of the expected updates. The values may overflow, so they are omitted if unused."""
        v = self.compute_values(w) if self.structure.terminates_at_limit else None
        return self.compute_mean_td_errors(w), v

    @cached_property
    def actor_update(self) -> Array:
        """The actor's expected update at the critic's fixed point, which is the field of the reduced ODE."""
        return self.compute_actor_update(*self.compute_errors_and_values(None))

    # Least-squares fits

    def compute_positive_pair_weights(self, state_weights: Array) -> Array:
        """``state_weights[..., S]`` times ``pi_corrected``, flattened, and positive at every updated pair."""
        weights = state_weights[..., None] * self.pi_corrected
        return flatten_pairs(restrict_to_support(weights, self.structure.updated_pairs))

    @cached_property
    def is_most_probable(self) -> Mask:
        return mark_most_probable_action(self.pi)

    @cached_property
    def feature_differences(self) -> Array:
        """The policy's features minus those of the most probable action, as ``[..., K, S * A]``."""
        return self.structure.compute_feature_differences(self.pi.argmax(axis=-1))

    def fit_compatible_weights(self, x: Array, state_weights: Array | None = None) -> Array:
        """``F^+ E[psi x]``: the minimum-norm least-squares fit of ``psi . w`` to ``x[..., S, A]``.

        ``state_weights`` are the actor's by default.
        """
        structure = self.structure
        if structure.policy.features is None:
            mean = sum_over_actions(x * structure.updated_pairs) / self.mdp.available.sum(axis=-1)
            return flatten_pairs((x - mean[..., None]) * structure.updated_pairs * np.ones_like(self.pi))

        def subtract_policy_mean(y: Array) -> Array:
            y = y.reshape(*y.shape[:-1], *self.mdp.R.shape)
            return flatten_pairs(y - np.einsum("...a,...a->...", self.pi, y)[..., None])

        weights = self.compute_positive_pair_weights(
            self.actor_weights if state_weights is None else state_weights
        )
        span, features = structure.score_span, self.feature_differences
        return solve_least_squares(span, weights, flatten_pairs(x), features, subtract_policy_mean)

    def remove_constant(self, v: Array) -> Array:
        """``v``, minus its mean under the critic's weights if the objective is average reward."""
        d = self.critic_weights
        return v - (np.vecdot(d, v) / d.sum(axis=-1))[..., None] if self.structure.average else v

    def fit_values(self, v: Array) -> Array:
        """The minimum-norm ``w`` that minimises ``remove_constant(Phi w - v)`` under the critic's weights."""
        structure, d = self.structure, self.critic_weights
        if structure.phi is None:
            return v * (d > 0)
        phi = reference = structure.phi.T
        if structure.average:  # differences from one state remove the constant with no cancellation
            reference = _subtract_state(phi, structure.updated.argmax())
            phi = _subtract_state(phi, d.argmax(axis=-1))
        return solve_least_squares(Span(reference, structure.updated), d, v, phi, self.remove_constant)

    # Error control

    def sum_along_trace(
        self, x: Array, lam: float, last: Array | None = None, time_discount: float = 1.0
    ) -> Array:
        sums = super().sum_along_trace(x, lam, last, time_discount)
        if self.gamma * lam > 1 - 1e-6 and not self.structure.time_limit:
            self.require_accuracy(EPS * abs(sums), abs(x))  # only differences between actions matter
        return sums

    def _is_within(self, tolerance: float, error: Array, size: Array, everywhere: bool) -> bool:
        """Whether ``error <= tolerance * size`` in weighted mean, and if ``everywhere`` in maximum too."""
        within = np.vecdot(self.actor_weights, self.average_over_actions(error - tolerance * size)) <= 0
        if everywhere:
            error, size = (
                flatten_pairs(x * self.structure.updated_pairs).max(axis=-1) for x in (error, size)
            )
            within &= error <= tolerance * size
        return bool(within.all())

    def require_accuracy(self, rounding: Array, size: Array, everywhere: bool = False) -> None:
        """Refuse if the error ``rounding[..., S, A]`` is too large for value differences of this ``size``."""
        if not self._is_within(TOLERANCE, rounding, size + 1e-4 * abs(self.structure.rewards), everywhere):
            raise NoAnswer(
                "The values or weights are so large that float64 loses the differences on which this answer "
                "depends, as when the horizon is enormous. Lower gamma, or use a tabular critic."
            )

    def require_accurate_advantages(self) -> None:
        """Refuse unless ``A_pi`` is accurate in rarely sampled states too."""
        self.require_accuracy(self.advantage.rounding, self.advantage.size, everywhere=True)

    def require_accurate_value_error(self, w: ArrayLike | None) -> None:
        """Refuse if ``Phi w - v_pi`` cancels so far that its differences between states are lost."""
        rounding = EPS * self.structure.compute_next_values(abs(self.compute_values(w)) + abs(self.v))
        self.require_accuracy(rounding, self.advantage.size + abs(self.compute_mean_td_errors(w)))

    def require_accurate_occupancy_gradient(self, eta: Array) -> None:
        """Refuse if summing terms of either sign over an episode would accumulate too much rounding error."""
        if (EPS * self.apply_resolvent(self.pi, self.gamma, eta, True) > TOLERANCE * eta + TINY).any():
            raise NoAnswer(
                "The horizon is too long for float64 to give the occupancy's gradient. Lower gamma."
            )

    def require_no_underflow(self, probabilities: Array) -> None:
        """Refuse if ``probabilities[..., S]`` underflows in a state that is sampled."""
        if (underflows := self.structure.visited & (probabilities <= TINY)).any():
            state = self.mdp.state_names[np.argwhere(underflows)[0, -1]]
            raise NoAnswer(f"The probability of state {state!r} underflows in float64.")

    def require_accurate_times(self) -> None:
        """Refuse a fixed point that depends on the times at which a state of underflowing weight occurs."""
        if self.structure.terminates_at_limit or (self.structure.time_limit and self.method.critic_trace):
            self.require_no_underflow(self.state_distribution)

    @cached_property
    def _pair_rounding(self) -> Array:
        """The rounding error of each pair's term of the actor's update, in feature differences."""
        lam, discount = self.method.actor_trace, self.structure.actor_discount
        rounding = self.sum_along_trace(self.fixed_point_errors.rounding, lam, None, discount)
        rounding = rounding + self.average_over_actions(rounding)[..., None]
        return flatten_pairs(self.pair_weights * rounding * ~self.is_most_probable)

    @property
    def actor_update_error(self) -> Array:
        """An estimate ``[K]`` of the rounding error in :attr:`actor_update`."""
        is_tabular = self.structure.policy.features is None
        return self._pair_rounding if is_tabular else abs(self.feature_differences) @ self._pair_rounding

    def is_equilibrium(self) -> bool:
        """Whether the reduced ODE's field vanishes at this one theta, or within ``EQUILIBRIUM_RADIUS`` of it.

        Each component is compared with its own change nearby, so that small rewards, a rare state or a
        saturated policy is not mistaken for an equilibrium.
        """
        structure = self.structure
        if self.pi[structure.updated_pairs].min() < 1e-20:
            return False
        shifts, U = (
            np.random.default_rng(0).uniform(-EQUILIBRIUM_RADIUS, EQUILIBRIUM_RADIUS, (3, len(self.theta))),
            None,
        )
        if structure.policy.features is not None:
            weights = self.compute_positive_pair_weights(self.actor_weights)
            U, W = structure.score_span.compute_conditioned_basis(weights, self.feature_differences)
            U = U * structure.updated_pairs.ravel()
            shifts = shifts[:, : len(W)] / abs(U).max(axis=1) @ W

        def compute_field(theta: Array) -> Array:
            model = self if theta is self.theta else TDSolver(structure, theta)
            terms = model.pair_weights * model.estimate_advantages(*model.compute_errors_and_values(None))
            terms = flatten_pairs(
                (terms - model.pi * terms.sum(axis=-1, keepdims=True)) * ~self.is_most_probable
            )
            return terms if U is None else U @ terms

        rounding = 20 * (self._pair_rounding if U is None else abs(U) @ self._pair_rounding)
        return is_near_root(compute_field, self.theta, shifts, rounding)


def _subtract_state(phi: Array, state: ArrayLike) -> Array:
    """``phi[m, S]`` minus its column ``state[...]``, and exactly 0 where the two differ only by rounding."""
    difference = phi - phi.T[np.asarray(state)][..., None]
    return difference * (abs(difference) > 1e-14 * abs(phi))


def build_td_solver(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: Critic = None,
    batch: bool = True,
    /,
    **choices: Unpack[Choices],
) -> TDSolver:
    """Validate a public function's arguments and fix the policy at ``theta``."""
    return TDSolver(build_td_structure(Method(mdp, policy, critic, **choices)), theta, batch)
