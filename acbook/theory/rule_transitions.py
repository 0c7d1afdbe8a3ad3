"""The transitions over which a rule's update is summed, their weights, and the part that a trace adds."""

from collections.abc import Collection

import numpy as np

from acbook._numerics.least_squares import TINY
from acbook.models.validation import Array, require_memory
from acbook.theory.fixed_policy import FixedPolicyModel, flatten_pairs
from acbook.theory.noise import TransitionDistribution, list_transitions
from acbook.theory.policy_derivatives import Dual, PolicyDerivatives
from acbook.theory.structure import MethodStructure, TransitionTable


class RuleTransitions:
    """Each transition that can be sampled, once for each next action and each phase.

    A phase is a set of times in an episode that the rule cannot distinguish, given its ``accessed_fields``.
    """

    def __init__(self, structure: MethodStructure, accessed_fields: Collection[str]) -> None:
        self._structure, method, mdp, T = structure, structure.method, structure.mdp, structure.time_limit
        reads_time = "gamma_t" in accessed_fields and structure.actor_discount < 1
        if reads_time and not T:
            raise ValueError("A rule that reads x.gamma_t needs Episodes with a length; got length=None.")
        #: ``actor_discount ** t`` multiplies the actor's weights, unless the rule applies it itself.
        self.actor_discount = 1.0 if reads_time else structure.actor_discount
        # The last phase is that of a truncation.
        if T:
            self._time_phases = np.arange(T) if reads_time else (np.arange(T) == T - 1) * min(T - 1, 1)
            phase_count, can_truncate = self._time_phases[-1] + 1, True
        else:
            rate = {"restart": 1 - method.gamma, "iid": 1}.get(structure.sampling, 0) * (
                "truncated" in accessed_fields
            )
            self._phase_probabilities = np.array([p for p in (1 - rate, rate) if p > 0])
            phase_count, can_truncate = len(self._phase_probabilities), rate > 0

        table, has_next_action = list_transitions(structure), method.critic_kind != "state"
        terminated = mdp.is_terminal[structure.transitions.next]
        terminated = terminated.repeat(
            np.where(terminated & structure.average, np.count_nonzero(mdp.start), 1)
        )
        behaviour = mdp.available * 1.0 if method.behaviour is None else method.behaviour
        is_sampled = (structure.visited[:, None] & (behaviour > 0))[table.state, table.action, None]
        is_sampled = is_sampled & (mdp.available[table.next] if has_next_action else True)
        require_memory("The list of transitions", 400 * int(phase_count) * int(is_sampled.sum()))
        self._phase, rows, self._next_action = np.nonzero(
            np.broadcast_to(is_sampled, (phase_count, *is_sampled.shape))
        )
        self._table = table = TransitionTable._make(column[rows] for column in table)
        self.count, is_cut = len(rows), can_truncate & (self._phase == phase_count - 1)
        integers = {
            "state": table.state,
            "action": table.action,
            "next_state": table.next,
            "next_action": self._next_action,
            "terminated": terminated[rows],
            "truncated": is_cut & ~terminated[rows],
        }
        #: The fields of the transitions, by name.
        self.columns = {name: x.astype(np.int64) for name, x in integers.items()} | {
            "reward": table.reward,
            "gamma": method.gamma * ~(mdp.is_terminal[table.next] | (is_cut & structure.terminates_at_limit)),
            "action_probability": behaviour[table.state, table.action],
            "gamma_t": structure.actor_discount ** (self._phase * float(reads_time)),
        }

    def _compute_phase_weights(self, source: FixedPolicyModel | PolicyDerivatives, for_actor: bool) -> Array:
        """The weight ``[..., transition]`` of each transition's phase and state, or its derivative."""
        if not self._structure.time_limit:
            d = source.discounted_distribution if for_actor else source.state_distribution
            return self._phase_probabilities[self._phase] * d[..., self._table.state]
        discounts = (self.actor_discount if for_actor else 1.0) ** np.arange(len(self._time_phases))
        first_times = np.unique(self._time_phases, return_index=True)[1]
        by_phase = np.add.reduceat((discounts * source.time_distribution.T).T, first_times)
        return np.moveaxis(by_phase, 0, -2)[..., self._phase, self._table.state]

    def _compute_outcome_probabilities(self, model: FixedPolicyModel) -> Array:
        """The probability of the next state, reward and next action, given the state and the action."""
        if model.method.critic_kind == "state":
            return self._table.probability
        pi = self._structure.policy.probabilities(model.theta, model.mdp)  # also in terminal states
        return self._table.probability * pi[..., self._table.next, self._next_action]

    def compute_weights(self, model: FixedPolicyModel, for_actor: bool) -> Array:
        """The weight ``[..., transition]`` of each transition in the actor's or the critic's update."""
        require_memory("The transitions of this batch", 48 * model.theta[..., 0].size * self.count)
        weights = np.maximum(self._compute_phase_weights(model, for_actor), TINY)
        return (
            weights
            * model.pi_b[..., self._table.state, self._table.action]
            * self._compute_outcome_probabilities(model)
        )

    def differentiate_weights(self, model: FixedPolicyModel, d: PolicyDerivatives, for_actor: bool) -> Array:
        """Their derivative ``[K, transition]``."""
        require_memory("The rule's Jacobian", 40 * model.theta.size * self.count)
        pairs = self._table.state, self._table.action
        result = self._compute_phase_weights(d, for_actor) * model.pi_b[pairs]
        result += self._compute_phase_weights(model, for_actor) * d.pi_b[:, *pairs]
        result *= self._compute_outcome_probabilities(model)
        if model.method.critic_kind != "state":
            result += (
                self.compute_weights(model, for_actor) * model.psi[self._table.next, self._next_action].T
            )
        return result

    def build_distribution(self, model: FixedPolicyModel) -> TransitionDistribution:
        distribution = TransitionDistribution(
            model, self._table._replace(probability=self._compute_outcome_probabilities(model))
        )
        if self._phase.any():
            raise ValueError(
                "The noise of a rule that reads x.truncated is not supported under sampling='restart'."
            )
        return distribution


class ActionValueTrace:
    """``E[phi(S, A) sum_{k >= 1} (gamma lambda)^k delta_k]``, which a built-in trace adds to one-step ``h``.

    Returns are a trace with lambda = 1. A compatible critic has mean 0, so its later TD errors are rewards.
    """

    def __init__(self, structure: MethodStructure) -> None:
        self._structure, self._is_compatible = structure, structure.method.compatible is not None
        self.lam = 1.0 if structure.method.fits_returns else structure.method.critic_trace
        if self.lam and structure.average:
            raise ValueError("Under average reward, critic_trace is supported only for a state-value critic.")

    def _compute_action_values(self, w: Array) -> Array:
        phi, shape = self._structure.phi, self._structure.rewards.shape
        if self._is_compatible:
            return np.zeros(shape)
        return w.reshape(*w.shape[:-1], *shape) if phi is None else np.tensordot(w, phi, (-1, -1))

    def _sum_features(self, y: Array) -> Array:
        return flatten_pairs(y) if self._structure.phi is None else np.tensordot(y, self._structure.phi, 2)

    def _compute_errors(self, pi: Array, q: Array, immediate: Array | float) -> Dual:
        """``immediate + gamma P pi q``, on an ordinary step and at a time limit."""
        structure = self._structure
        bootstrap = structure.gamma * structure.compute_next_values(np.vecdot(pi, q))
        return immediate + bootstrap, immediate + bootstrap * (not structure.terminates_at_limit)

    def compute_update(self, model: FixedPolicyModel, w: Array, with_rewards: bool = True) -> Array | float:
        if not self.lam:
            return 0.0
        q = self._compute_action_values(w)
        errors, last = self._compute_errors(model.pi, q, with_rewards * self._structure.rewards - q)
        future_errors = model.sum_along_trace(errors, self.lam, last) - model.sum_along_trace(errors, 0, last)
        terms = model.critic_weights[..., None] * model.pi * future_errors
        return (
            self._structure.policy.weighted_score(model.pi, terms)
            if self._is_compatible
            else self._sum_features(terms)
        )

    def compute_jacobian(self, model: FixedPolicyModel, d: PolicyDerivatives, w: Array) -> Array | float:
        if not self.lam:
            return 0.0
        q = self._compute_action_values(w)
        x, last = zip(
            self._compute_errors(model.pi, q, self._structure.rewards - q),
            self._compute_errors(d.pi, q, 0.0),
            strict=True,
        )
        (y, dy), (first, d_first) = (d.differentiate_trace_sums(x, last, lam, False) for lam in (self.lam, 0))
        by_theta = (
            d.differentiate_score_sum(y - first, dy - d_first)
            if self._is_compatible
            else self._sum_features(dy - d_first)
        )
        by_w = self.compute_update(model, np.eye(len(w)), with_rewards=False) * np.ones((len(w), 1))
        return np.vstack([by_theta, by_w]).T
