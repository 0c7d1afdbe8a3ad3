"""A method at a fixed policy: the distribution of its samples, and expectations under that distribution."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from acbook._numerics.least_squares import restrict_to_support
from acbook._numerics.resolvent import ResolventSolver
from acbook._numerics.unichain import UnichainSolver
from acbook.exact import chain
from acbook.models.softmax import compute_tabular_score_norms
from acbook.models.validation import Array, require_memory, require_single_vector
from acbook.theory.episodes import average_truncated_sums, compute_time_distribution
from acbook.theory.structure import MethodStructure, require_dense_size


class FixedPolicyModel:
    """A :class:`MethodStructure` at ``theta[..., K]``, which must be one vector unless ``batch``.

    An argument may have one more leading axis than the batch, along which it lists several functions.
    """

    def __init__(self, structure: MethodStructure, theta: ArrayLike, batch: bool = True) -> None:
        self.structure, self.method = structure, structure.method
        self.mdp, self.gamma = structure.mdp, structure.gamma
        self.theta = structure.policy.parameters(self.mdp, theta)
        if not batch:
            require_single_vector("theta", self.theta)
        reachable, behaviour = structure.reachable[:, None], self.method.behaviour
        #: The target and behaviour policies ``[..., S, A]``, which are 0 in unreachable states.
        self.pi = structure.policy.probabilities(self.theta, self.mdp) * reachable
        self.pi_b = self.pi if behaviour is None else np.broadcast_to(behaviour * reachable, self.pi.shape)
        #: ``pi_b`` times the importance-sampling ratio, if the method applies one.
        self.pi_corrected = self.pi_b if self.method.correction == "none" else self.pi
        self._resolvent_solvers: dict[tuple[int, float], ResolventSolver] = {}
        self._unichain_solvers: dict[int, UnichainSolver] = {}

    def get_resolvent_solver(self, pi: Array, discount: float) -> ResolventSolver:
        """The cached solver for ``I - discount P_pi``. ``pi`` is one of this model's three policies."""
        if (key := (id(pi), discount)) not in self._resolvent_solvers:
            if self.structure.average:  # a reset takes no time, so it is not discounted
                P = chain.build_policy_chain(self.mdp, discount * pi)
                solver = ResolventSolver(chain.build_sparse_reset_chain(self.mdp, P), 1.0)
            else:
                solver = ResolventSolver(chain.build_policy_chain(self.mdp, pi), discount)
            self._resolvent_solvers[key] = solver
        return self._resolvent_solvers[key]

    def get_unichain_solver(self, pi: Array) -> UnichainSolver:
        """The cached solver for the stationary distribution and the Poisson equation of ``pi``."""
        if id(pi) not in self._unichain_solvers:
            P = self.structure.build_trajectory_chain(pi)
            self._unichain_solvers[id(pi)] = UnichainSolver(P, ~self.mdp.is_terminal)
        return self._unichain_solvers[id(pi)]

    def apply_resolvent(self, pi: Array, discount: float, y: Array, transpose: bool = False) -> Array:
        """``(I - discount P_pi)^-1 y``, or ``y (I - discount P_pi)^-1`` if ``transpose``."""
        if discount == 0:
            return y
        y = y * self.structure.reachable * np.ones(pi.shape[:-1])
        return self.get_resolvent_solver(pi, discount).solve(y, transpose) * self.structure.reachable

    def compute_occupancy(self, pi: Array) -> Array:
        """The unnormalised occupancy measure ``eta = mu (I - gamma P_pi)^-1``."""
        return self.apply_resolvent(pi, self.gamma, self.mdp.start, transpose=True)

    def compute_stationary_distribution(self, pi: Array) -> Array:
        """``nu``, with ``nu P_pi = nu``."""
        return self.get_unichain_solver(pi).stationary.reshape(pi.shape[:-1])

    @cached_property
    def time_distribution(self) -> Array:
        """Under a time limit, the long-run probability ``[T, ..., S]`` of each time and state."""
        assert self.structure.time_limit
        return compute_time_distribution(self.mdp, self.pi_b, self.structure.time_limit)

    def _discount_times(self, discount: float) -> Array:
        """``discount ** t * time_distribution[t]``."""
        return (discount ** np.arange(len(self.time_distribution)) * self.time_distribution.T).T

    @cached_property
    def state_distribution(self) -> Array:
        """The long-run distribution ``[..., S]`` of the sampled state."""
        match self.structure.sampling:
            case "restart":
                d = self.compute_occupancy(self.pi_b)
            case "unbroken":
                d = self.compute_stationary_distribution(self.pi_b)
            case "episodes":
                d = self.time_distribution.sum(axis=0)
            case _:
                d = self.method.initial_distribution * np.ones(self.pi.shape[:-1])
        return restrict_to_support(d / d.sum(axis=-1, keepdims=True), self.structure.visited)

    @cached_property
    def actor_weights(self) -> Array:
        """The weight ``[..., S]`` of each state in the actor's expected update."""
        structure, weights = self.structure, self.state_distribution * self.structure.interest
        if self.method.correction == "emphatic":  # m = (d_b i) (I - gamma P_pi)^-1
            m = self.apply_resolvent(self.pi, self.gamma, weights, transpose=True)
            return restrict_to_support(m, structure.updated)
        if structure.actor_discount == 1:
            return weights
        support = structure.updated & ((self.gamma > 0) | (self.mdp.start > 0))
        return restrict_to_support(self.discounted_distribution * structure.interest, support)

    @cached_property
    def discounted_distribution(self) -> Array:
        """The long-run mean of ``actor_discount ** t 1{S_t = s}``, for the time ``t`` within the episode."""
        if self.structure.actor_discount == 1:
            return self.state_distribution
        if self.structure.time_limit:
            return self._discount_times(self.gamma).sum(axis=0)
        termination = chain.compute_next_values(self.mdp, self.mdp.is_terminal.astype(float))
        episode_rate = np.vecdot(self.state_distribution, np.vecdot(self.pi_b, termination))
        return episode_rate[..., None] * self.compute_occupancy(self.pi_b)

    @cached_property
    def critic_weights(self) -> Array:
        """The weight ``[..., S]`` of each state in the critic's expected update."""
        weights, lam = self.state_distribution * self.structure.interest, self.method.critic_trace
        if self.method.correction == "emphatic":
            return lam * weights + (1 - lam) * self.actor_weights
        return weights

    @cached_property
    def pair_weights(self) -> Array:
        """The weight ``[..., S, A]`` of each state-action pair in the actor's expected update."""
        return self.actor_weights[..., None] * self.pi_corrected

    def average_over_actions(self, x: Array) -> Array:
        """``E[x(s, A) | s]`` under ``pi_corrected``."""
        return np.einsum("...a,...a->...", self.pi_corrected, x)

    def sum_along_trace(
        self, x: Array, lam: float, last: Array | None = None, time_discount: float = 1.0
    ) -> Array:
        """``E[sum_k (gamma lambda)^k x(S_k, A_k) | s, a]``.

        The sum stops at a time limit, with ``last`` for ``x`` on the final step. It is then averaged over the
        time ``t`` at which ``s`` is sampled, with the additional weight ``time_discount ** t``.
        """
        decay, compute_next_values = self.gamma * lam, self.structure.compute_next_values

        def back_up(G: Array) -> Array:
            return decay * compute_next_values(self.average_over_actions(G))

        if self.structure.time_limit:
            time_weights, last = self._discount_times(time_discount), x if last is None else last
            return average_truncated_sums(time_weights, x, last, back_up if decay else None)
        if lam == 0:
            return x
        future = self.apply_resolvent(self.pi_corrected, decay, self.average_over_actions(x))
        return x + decay * compute_next_values(future)

    def insert_batch_axes(self, functions: Array) -> Array:
        """``functions[n, ...]`` with an axis of length 1 for each batch axis, after the first axis."""
        require_memory("This batch of policies", 24 * len(functions) * self.pi.size)
        return functions.reshape(len(functions), *[1] * (self.theta.ndim - 1), *functions.shape[1:])

    def compute_score_product(self, x: Array) -> Array:
        """``E[psi(S, A) x(S, A)]`` under the actor's weights."""
        return self.structure.policy.weighted_score(self.pi, self.pair_weights * x)

    @cached_property
    def psi(self) -> Array:
        """The score function, as ``[..., S, A, K]``."""
        require_dense_size("A matrix over the policy's parameters", self.structure.policy.n_params)
        return self.structure.policy.score(self.theta, self.mdp)

    @cached_property
    def psi_squared(self) -> Array:
        """``|psi|^2``, as ``[..., S, A]``."""
        if self.structure.policy.features is None:
            return compute_tabular_score_norms(self.pi)
        return np.vecdot(self.psi, self.psi)

    def sum_score_outer_products(self, weights: Array) -> Array:
        """``sum_{s,a} weights(s, a) psi psi^T``."""
        psi = self.psi.reshape(*self.pi.shape[:-2], self.mdp.R.size, -1)
        return psi.mT @ (flatten_pairs(weights)[..., None] * psi)


def flatten_pairs(x: Array) -> Array:
    """``x[..., S, A]`` as ``[..., S * A]``."""
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
