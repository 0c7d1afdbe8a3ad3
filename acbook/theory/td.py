"""The expected updates of actor-critic with a TD(lambda) critic, and the critic's system ``M w = b``."""

from functools import cached_property

import numpy as np

from acbook.models.validation import Array
from acbook.theory.fixed_policy import FixedPolicyModel


class TDSystem(FixedPolicyModel):
    """A fixed policy with a state-value critic ``v = Phi w``.

    ``errors[..., S, A]`` is the expected TD error ``r + gamma P v - v``, minus the gain under average reward.
    ``v`` itself is needed only with ``Episodes(bootstrap=False)``.
    """

    def compute_final_errors(self, errors: Array, v: Array | None) -> Array:
        """The expected TD error on the last step before a time limit."""
        if not self.structure.terminates_at_limit:
            return errors
        if v is None:
            raise ValueError("Episodes(bootstrap=False) needs the values v as well as the TD errors.")
        return errors - self.gamma * self.structure.compute_next_values(v)

    def estimate_advantages(self, errors: Array, v: Array | None = None) -> Array:
        """The expected GAE estimate ``E[sum_k (gamma lambda)^k delta_k | s, a]``."""
        last = self.compute_final_errors(errors, v)
        return self.sum_along_trace(errors, self.method.actor_trace, last, self.structure.actor_discount)

    def compute_actor_update(self, errors: Array, v: Array | None = None) -> Array:
        """``g = E[psi(S, A) sum_k (gamma lambda)^k delta_k]``."""
        return self.compute_score_product(self.estimate_advantages(errors, v))

    def sum_along_critic_trace(self, x: Array, last: Array) -> Array:
        """``E[sum_k (gamma lambda)^k x(S_k, A_k) | s]``, with ``last`` for ``x`` at a time limit."""
        lam = self.method.critic_trace
        if self.structure.time_limit:
            return self.average_over_actions(self.sum_along_trace(x, lam, last))
        return self.apply_resolvent(self.pi_corrected, self.gamma * lam, self.average_over_actions(x))

    def compute_return_errors(self, errors: Array, v: Array | None) -> Array:
        """The expected lambda-return minus the value, as ``[..., S]``."""
        return self.sum_along_critic_trace(errors, self.compute_final_errors(errors, v))

    def compute_critic_update(self, errors: Array, v: Array | None = None) -> Array:
        """``h = E[phi(S) sum_k (gamma lambda)^k delta_k] = b - M w``."""
        return self.structure.sum_critic_features(self.critic_weights * self.compute_return_errors(errors, v))

    def split_bootstrap(self, next_values: Array) -> tuple[Array, Array]:
        """What the lambda-return takes from ``next_values`` on an ordinary step, and at a time limit."""
        at_limit = 0 if self.structure.terminates_at_limit else self.gamma
        return self.gamma * (1 - self.method.critic_trace) * next_values, at_limit * next_values

    def apply_td_operator(self, v: Array, gain: Array | float) -> Array:
        """``(I - gamma lambda P)^-1 (v - gamma P v + gain)``: ``v`` minus a reward-free lambda-return."""
        bootstrap = self.sum_along_critic_trace(*self.split_bootstrap(self.structure.compute_next_values(v)))
        return v - bootstrap + (gain / (1 - self.method.critic_trace) if self.structure.average else 0)

    @cached_property
    def system(self) -> tuple[Array, Array]:
        """``M = T (I - gamma P) Phi`` and ``b = T r``, where ``T = Phi^T D (I - gamma lambda P)^-1``."""
        structure = self.structure
        identity = self.insert_batch_axes(structure.unit_weights)
        weighted_features = self.critic_weights * self.insert_batch_axes(structure.update_features)
        columns = self.apply_td_operator(structure.compute_values(identity), structure.get_gain(identity))
        M = np.einsum("i...s,j...s->...ij", weighted_features, columns, optimize=len(identity) > 20)
        return M, self.compute_critic_update(structure.rewards, np.zeros(self.mdp.n_states))
