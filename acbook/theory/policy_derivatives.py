"""Exact derivatives in theta of the distributions and the expectations of a :class:`FixedPolicyModel`."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from acbook._numerics.least_squares import EPS, TINY, TOLERANCE
from acbook.exact.chain import compute_next_values
from acbook.models.validation import Array, NoAnswer, require_memory
from acbook.theory.fixed_policy import FixedPolicyModel, flatten_pairs

#: An array, and its derivative along an additional first axis of length K.
Dual = tuple[Array, Array]


class PolicyDerivatives:
    """Each attribute is the derivative ``[K, ...]`` of the model's attribute of the same name."""

    def __init__(self, model: FixedPolicyModel) -> None:
        require_memory("The Jacobian", 100 * model.theta.size * model.pi.size)
        self._model, self._structure, self._method = model, model.structure, model.method
        self.pi = model.pi * np.moveaxis(model.psi, -1, 0)
        self.pi_b = self.pi * (self._method.behaviour is None)
        self.pi_corrected = self.pi_b if self._method.correction == "none" else self.pi

    def _compute_inflow(self, weights: Array, pi: Array) -> Array:
        """``weights P_pi``, which is linear in ``weights[..., S]`` and in ``pi[..., S, A]``."""
        return flatten_pairs(weights[..., None] * pi) @ self._model.mdp.transitions

    def _solve_checked(self, solve: Callable[[Array], Array], inflow: Array, weights: Array) -> Array:
        """``solve(inflow)``. A probe of the size of its rounding errors shows how far they are amplified."""
        probe = EPS * weights * np.random.default_rng(0).normal(size=len(weights))
        solutions = solve(np.vstack([inflow, probe]))
        if np.any(abs(solutions[-1]) > TOLERANCE * weights + TINY):
            raise NoAnswer(
                "At this theta the chain mixes too slowly to differentiate its state distribution in float64."
            )
        return solutions[:-1]

    def _differentiate_occupancy(self, weights: Array, d_source: Array, pi: Array, d_pi: Array) -> Array:
        """The derivative of ``weights = source + gamma weights P_pi``."""
        solve = partial(self._model.apply_resolvent, pi, self._model.gamma, transpose=True)
        return self._solve_checked(
            solve, d_source + self._model.gamma * self._compute_inflow(weights, d_pi), weights
        )

    @cached_property
    def time_distribution(self) -> Array:
        """As ``[T, K, S]``."""
        model, mu = self._model, self._model.time_distribution
        require_memory("The Jacobian under this time limit", 24 * mu.size * model.theta.size)
        d_mu = np.zeros((len(mu), *self.pi.shape[:-1]))
        for t in range(len(mu) - 1):
            inflow = self._compute_inflow(d_mu[t], model.pi_b) + self._compute_inflow(mu[t], self.pi_b)
            d_mu[t + 1] = inflow * ~model.mdp.is_terminal
        return d_mu - mu[:, None] * d_mu.sum(axis=(0, 2))[:, None]

    @cached_property
    def state_distribution(self) -> Array:
        """``d`` is proportional to ``mu + gamma d P`` under restarts, and is ``d P`` on one trajectory."""
        model, d, sampling = self._model, self._model.state_distribution, self._structure.sampling
        if sampling == "iid" or self._method.behaviour is not None:
            return np.zeros(self.pi.shape[:-1])
        if sampling == "episodes":
            return self.time_distribution.sum(axis=0)

        def solve(inflow: Array) -> Array:
            if sampling == "restart":
                change = model.apply_resolvent(model.pi_b, model.gamma, model.gamma * inflow, transpose=True)
            else:  # over one regeneration cycle
                change = model.get_unichain_solver(model.pi_b).resolvent.solve(inflow, transpose=True)
            change = change * self._structure.visited
            return change - d * change.sum(axis=-1, keepdims=True)

        return self._solve_checked(solve, self._compute_inflow(d, self.pi_b), d)

    @cached_property
    def discounted_distribution(self) -> Array:
        """With no time limit. Its source is the initial distribution times the rate of terminations."""
        model, mdp = self._model, self._model.mdp
        if self._structure.actor_discount == 1:
            return self.state_distribution
        d_pairs = (
            self.state_distribution[..., None] * model.pi_b + model.state_distribution[:, None] * self.pi_b
        )
        d_rate = np.tensordot(d_pairs, compute_next_values(mdp, mdp.is_terminal.astype(float)), 2)
        return self._differentiate_occupancy(
            model.discounted_distribution, np.outer(d_rate, mdp.start), model.pi_b, self.pi_b
        )

    @cached_property
    def actor_weights(self) -> Array:
        model, weights = self._model, self.discounted_distribution * self._structure.interest
        if self._method.correction == "emphatic":
            return self._differentiate_occupancy(model.actor_weights, weights, model.pi, self.pi)
        return weights

    @cached_property
    def critic_weights(self) -> Array:
        weights, lam = self.state_distribution * self._structure.interest, self._method.critic_trace
        return (
            lam * weights + (1 - lam) * self.actor_weights
            if self._method.correction == "emphatic"
            else weights
        )

    def differentiate_trace_sums(self, x: Dual, last: Dual, lam: float, for_actor: bool) -> Dual:
        """``weights(s) pi_corrected(a|s) sum_along_trace(x, lam, last)``, for the actor or the critic."""
        model, structure, decay = self._model, self._structure, self._model.gamma * lam

        def weight_actions(y: Array, dy: Array) -> Dual:
            return model.pi_corrected * y, self.pi_corrected * y + model.pi_corrected * dy

        def weight_states(weights: Array, d_weights: Array, y: Array, dy: Array) -> Dual:
            return weights[:, None] * y, d_weights[..., None] * y + weights[:, None] * dy

        if not structure.time_limit:
            y = model.sum_along_trace(x[0], lam)
            d_future = model.apply_resolvent(
                model.pi_corrected, decay, weight_actions(y, x[1])[1].sum(axis=-1)
            )
            terms = weight_actions(y, x[1] + decay * structure.compute_next_values(d_future))
            if for_actor:
                return weight_states(model.actor_weights, self.actor_weights, *terms)
            return weight_states(model.critic_weights, self.critic_weights, *terms)
        total, d_total, terms = np.zeros_like(model.pi), np.zeros_like(self.pi), weight_actions(*last)
        for t in reversed(range(structure.time_limit)):
            factor = structure.interest * (structure.actor_discount**t if for_actor else 1)
            y, dy = weight_states(
                factor * model.time_distribution[t], factor * self.time_distribution[t], *terms
            )
            total, d_total = total + y, d_total + dy
            future, d_future = (decay * structure.compute_next_values(part.sum(axis=-1)) for part in terms)
            terms = weight_actions(x[0] + future, x[1] + d_future)
        return total, d_total

    def differentiate_score_sum(self, y: Array, dy: Array) -> Array:
        """The derivative of ``sum_{s,a} y psi``. That of ``psi(s, a)`` is ``-E[psi psi^T | s]``."""
        model = self._model
        curvature = model.sum_score_outer_products(model.pi * y.sum(axis=-1, keepdims=True))
        return self._structure.policy.weighted_score(model.pi, dy) - curvature
