"""The fields of ``x``: one transition, with the policy and the features evaluated on it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from acbook._compiler.errors import raise_rule_error
from acbook._compiler.ir.ops import Op
from acbook._compiler.rule.spec import KernelSpec
from acbook._compiler.tracing.loops import (
    ArrayRef,
    EntryFunction,
    Index,
    Indexable,
    create_lazy_list,
    materialise_list,
    reduce_max,
    reduce_sum,
    select_entry,
)
from acbook._compiler.tracing.scalar import Scalar, apply_op, apply_ufunc, get_zero, select, to_scalar
from acbook._compiler.tracing.vector import SegmentUpdate, Vector

_NEEDS_ACTION_CRITIC = "requires a critic of actions. Pass critic=Sarsa() or critic=Compatible()."


class Sample(NamedTuple):
    """A sampled transition. A rule that reads a field whose value is ``None`` gets a ``RuleError``."""

    state: Scalar
    action: Scalar
    reward: Scalar
    next_state: Scalar
    #: The discount of the next value, which is 0 at termination.
    gamma: Scalar
    #: The probability with which the action was drawn.
    action_probability: Scalar
    #: Whether a terminal state was reached, and whether the trajectory is cut otherwise; of any dtype.
    terminated: Scalar | None = None
    truncated: Scalar | None = None
    #: A draw from the policy in ``next_state``, for a critic of actions.
    next_action: Scalar | None = None
    #: The decay of an eligibility trace, apart from lambda.
    carry: Scalar | None = None
    #: The discount since the start of the episode. ``None`` is 1.
    gamma_t: Scalar | None = None


class StatePolicy:
    """The softmax policy in one state."""

    def __init__(self, spec: KernelSpec, theta: ArrayRef, state: Scalar) -> None:
        self._spec, self._theta, n_actions = spec, theta, spec.n_actions
        #: The index of the pair (state, 0).
        self.first_pair = state * n_actions
        create_list = materialise_list if spec.policy_features else create_lazy_list
        self._logits = create_list(n_actions, self._compute_logit)
        self._shift = apply_op(Op.STOP_GRADIENT, reduce_max(n_actions, self._logits.__getitem__))
        self.unnormalised_probabilities = weights = materialise_list(
            n_actions, lambda b: apply_op(Op.EXP_NONPOSITIVE, self._logits[b] - self._shift)
        )
        self._normaliser = reduce_sum(n_actions, weights.__getitem__)
        scale = 1.0 / self._normaliser
        self.pi = create_lazy_list(n_actions, lambda b: weights[b] * scale)

    def _get_feature(self, features: ArrayRef, action: Index, k: Index) -> Scalar:
        return features[self.first_pair * self._spec.n_params + action * self._spec.n_params + k]

    def _compute_logit(self, action: Index) -> Scalar:
        spec, theta = self._spec, self._theta
        if features := spec.policy_features:
            logit = reduce_sum(spec.n_params, lambda k: theta[k] * self._get_feature(features, action, k))
        else:
            logit = theta[self.first_pair + action]
        return logit + spec.logit_offsets[self.first_pair + action] if spec.logit_offsets else logit

    @cached_property
    def log_pi(self) -> Indexable:
        log_normaliser = apply_ufunc(np.log, self._normaliser)
        return materialise_list(
            self._spec.n_actions, lambda b: self._logits[b] - self._shift - log_normaliser
        )

    @cached_property
    def entropy(self) -> Scalar:
        pi, log_pi = self.pi, self.log_pi
        return -reduce_sum(self._spec.n_actions, lambda b: select(pi[b] > 0, pi[b] * log_pi[b], 0.0))

    def backpropagate(self, compute_logit_derivative: EntryFunction) -> Vector:
        """Return the gradient in theta of a function with the given derivatives in this state's logits."""
        n_actions, n_params, features = self._spec.n_actions, self._spec.n_params, self._spec.policy_features
        if not features:
            return Vector(n_params, None, SegmentUpdate(self.first_pair, n_actions, compute_logit_derivative))
        derivatives = materialise_list(n_actions, compute_logit_derivative)
        return Vector(
            n_params,
            lambda k: reduce_sum(n_actions, lambda b: derivatives[b] * self._get_feature(features, b, k)),
        )

    def compute_score(self, action: Scalar) -> Vector:
        """``1 - pi(action)`` is summed over the other actions, so it is accurate even when it is tiny."""
        complement = reduce_sum(self._spec.n_actions, lambda b: select(action == b, 0.0, self.pi[b]))
        return self.backpropagate(lambda b: select(action == b, complement, -self.pi[b]))


def _require_field[Field](name: str, value: Field | None, reason: str) -> Field:
    if value is None:
        raise_rule_error(f"x.{name} {reason}")
    return value


class TransitionFields:
    """Each public attribute is a field of ``x``. It is evaluated lazily, at the step's initial parameters.

    :param next_policy: the policy in ``sample.next_state``, for a critic of actions.
    """

    def __init__(
        self, spec: KernelSpec, sample: Sample, policy: StatePolicy, next_policy: StatePolicy | None = None
    ) -> None:
        self._spec, self._sample, self._policy, self._next_policy = spec, sample, policy, next_policy
        self.state = sample.state.assume_bounds(0, spec.n_states - 1)
        self.next_state = sample.next_state.assume_bounds(0, spec.n_states - 1)
        self.action = sample.action.assume_bounds(0, spec.n_actions - 1)
        self.reward, self.gamma = sample.reward, sample.gamma

    def _get_feature_row(self, row: Scalar) -> Vector:
        n_weights = self._spec.n_weights
        if features := self._spec.critic_features:
            return Vector.from_array(ArrayRef(features.name, row * n_weights), n_weights)
        return Vector(n_weights, None, SegmentUpdate.from_entry(row, to_scalar(1.0)))

    def _get_pair_features(self, policy: StatePolicy, action: Scalar) -> Vector:
        if self._spec.critic_kind == "compatible":
            return policy.compute_score(action)
        return self._get_feature_row(policy.first_pair + action)

    @cached_property
    def phi(self) -> Vector:
        if self._next_policy:
            return self._get_pair_features(self._policy, self.action)
        return self._get_feature_row(self.state)

    @cached_property
    def phi_next(self) -> Vector:
        if self._next_policy:
            return self._get_pair_features(self._next_policy, self.next_action)
        return self._get_feature_row(self.next_state)

    @cached_property
    def phi_mean(self) -> Vector:
        _require_field("phi_mean", self._next_policy, _NEEDS_ACTION_CRITIC)
        spec, pi, first_pair = self._spec, self._policy.pi, self._policy.first_pair
        if spec.critic_kind == "compatible":
            return Vector(spec.n_weights, None)
        if not (features := spec.critic_features):
            return Vector(spec.n_weights, None, SegmentUpdate(first_pair, spec.n_actions, pi.__getitem__))
        return Vector(
            spec.n_weights,
            lambda k: reduce_sum(
                spec.n_actions, lambda b: pi[b] * features[(first_pair + b) * spec.n_weights + k]
            ),
        )

    @cached_property
    def psi(self) -> Vector:
        return self._policy.compute_score(self.action)

    @cached_property
    def rho(self) -> Scalar:
        if not self._spec.uses_ratios:
            return to_scalar(1.0)
        return select_entry(self._policy.pi, self.action) / self._sample.action_probability

    @cached_property
    def log_pi(self) -> Scalar:
        return select_entry(self._policy.log_pi, self.action)

    @cached_property
    def next_action(self) -> Scalar:
        action = _require_field("next_action", self._sample.next_action, _NEEDS_ACTION_CRITIC)
        return action.assume_bounds(0, self._spec.n_actions - 1)

    @cached_property
    def log_pi_next(self) -> Scalar:
        policy = _require_field("log_pi_next", self._next_policy, _NEEDS_ACTION_CRITIC)
        return select_entry(policy.log_pi, self.next_action)

    @cached_property
    def entropy(self) -> Scalar:
        return self._policy.entropy

    @cached_property
    def entropy_gradient(self) -> Vector:
        pi, log_pi, entropy = self._policy.pi, self._policy.log_pi, self.entropy
        return self._policy.backpropagate(
            lambda b: select(pi[b] > 0, -pi[b] * (log_pi[b] + entropy), get_zero())
        )

    @cached_property
    def terminated(self) -> Scalar:
        return _require_field("terminated", self._sample.terminated, "is not available here.").astype(bool)

    @cached_property
    def truncated(self) -> Scalar:
        reason = (
            "depends on the sampler's restarts and time limit, which MeanField omits. Use sample_updates."
        )
        return _require_field("truncated", self._sample.truncated, reason).astype(bool)

    @cached_property
    def carry(self) -> Scalar:
        reason = (
            "links consecutive steps. Independent states and replay have no time order, and a rule's trace "
            "has no mean field: for that, use actor_trace and critic_trace."
        )
        return _require_field("carry", self._sample.carry, reason)

    @cached_property
    def weight(self) -> Scalar:
        return self._spec.state_weights[self.state] if self._spec.state_weights else to_scalar(1.0)

    @cached_property
    def gamma_t(self) -> Scalar:
        return to_scalar(1.0) if self._sample.gamma_t is None else self._sample.gamma_t
