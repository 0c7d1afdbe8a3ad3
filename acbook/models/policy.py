"""Softmax policies, their score functions, and state-aggregation features."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from acbook.models.mdp import MDP, require_mdp
from acbook.models.softmax import (
    centre_features,
    compute_log_softmax,
    compute_logit_gradient,
    compute_softmax,
)
from acbook.models.validation import (
    Array,
    Immutable,
    Mask,
    raise_on_invalid_entry,
    require_memory,
    to_finite_array,
    to_float_array,
    validate_distribution,
    validate_integer,
)

_APPENDED_HINT = "The loader appended a terminal state to the model"
_FINAL_METHODS = "probabilities log_probabilities score weighted_score parameters _compute_logits"


class Softmax(Immutable):
    """The policy ``pi(a|s) = exp(z[s, a]) / sum_b exp(z[s, b])``, with ``z = features @ theta + offset``.

    :param features: ``[S, A, K]``
    :param offset: fixed logits ``[S, A]``, if any.

    ``theta`` may have leading batch axes in every method. Given an ``mdp``, a method excludes its unavailable
    actions; a policy built from an MDP does so by default.
    """

    #: ``[S, A, K]``, or ``None`` if the policy is tabular.
    features: Array | None
    offset: Array | None
    n_states: int
    n_actions: int
    #: ``K``, the length of ``theta``.
    n_params: int
    _available: Mask | bool = True
    _end_appended = False

    def __init__(self, features: ArrayLike, offset: ArrayLike | None = None) -> None:
        features = to_finite_array("features", features, (None, None, None))
        if features.size == 0:
            raise ValueError(f"features must have shape (S, A, K), none of them 0; got {features.shape}.")
        S, A, K = features.shape
        offset = None if offset is None else to_finite_array("offset", offset, (S, A))
        self._set_attributes(features=features, offset=offset, n_states=S, n_actions=A, n_params=K)

    @classmethod
    def tabular(cls, mdp: MDP) -> Self:
        """One logit for each state and action, at ``theta[s * n_actions + a]``."""
        policy, (S, A) = cls.__new__(cls), require_mdp(mdp).R.shape
        policy._set_attributes(features=None, offset=None, n_states=S, n_actions=A, n_params=S * A)
        policy._set_attributes(_available=mdp.available, _end_appended=mdp.end_appended)
        return policy

    @classmethod
    def grouped(cls, mdp: MDP, groups: Iterable[Hashable]) -> Self:
        """One logit for each group of states and action, at ``theta[g * n_actions + a]``.

        ``groups`` is read as by :func:`group_features`.
        """
        (S, A), membership = require_mdp(mdp).R.shape, mdp.per_state("groups", group_features(groups))
        if len(membership) != S:
            raise ValueError(
                f"groups must have one label for each of the {S - mdp.end_appended} states; "
                f"got {len(membership)}."
            )
        require_memory("The grouped policy's features", 16 * membership.size * A * A)
        policy = cls(np.einsum("sg,ab->sagb", membership, np.eye(A)).reshape(S, A, -1))
        policy._set_attributes(_available=mdp.available)
        return policy

    def unroll(self, T: int) -> Softmax:
        """This policy at every time, with the same ``theta``, for ``mdp.unroll(T)``."""
        time_count, S, A = validate_integer("T", T, 1) + 1, self.n_states, self.n_actions
        require_memory(f"The features at {time_count:,} times", 16 * time_count * S * A * self.n_params)
        offset = None if self.offset is None else np.tile(self.offset, (time_count, 1))
        policy = type(self).__new__(type(self))
        Softmax.__init__(policy, np.tile(self._get_dense_features(), (time_count, 1, 1)), offset)
        policy._set_attributes(_available=np.tile(np.broadcast_to(self._available, (S, A)), (time_count, 1)))
        return policy

    def _get_dense_features(self) -> Array:
        if self.features is None:
            return np.eye(self.n_params).reshape(self.n_states, self.n_actions, -1)
        return self.features

    def __repr__(self) -> str:
        name = "tabular Softmax" if self.features is None else "Softmax"
        return f"<{name}: {self.n_states} states, {self.n_actions} actions, {self.n_params} parameters>"

    def parameters(self, mdp: MDP | None, theta: ArrayLike) -> Array:
        """``theta`` as a float64 array ``[..., K]``, after checking that it and ``mdp`` fit this policy."""
        if mdp is not None and require_mdp(mdp).R.shape != (self.n_states, self.n_actions):
            hint = ""
            if mdp.end_appended and self.n_states == mdp.n_states - 1:
                hint = f" {_APPENDED_HINT}: pad features and offset, as mdp.per_state('features', features)."
            elif mdp.n_states % self.n_states == 0 and mdp.n_actions == self.n_actions:
                hint = " For mdp.unroll(T), use policy.unroll(T)."
            raise ValueError(f"policy does not fit mdp: they are {self} and {mdp}.{hint}")
        theta = np.atleast_1d(to_float_array("theta", theta))
        requirement = "every entry must be finite"
        if theta.ndim > 1:
            requirement += ". If these are runs of which some diverged, use out.theta[~out.diverged]"
        raise_on_invalid_entry("theta", theta, ~np.isfinite(theta), requirement)
        if theta.shape[-1] != self.n_params:
            hint = " For a batch of values pass theta[..., None]." if self.n_params == 1 else ""
            if self._end_appended and theta.shape[-1] == self.n_params - self.n_actions:
                hint = f" {_APPENDED_HINT}: append {self.n_actions} zeros as its logits."
            raise ValueError(f"theta must have shape (..., {self.n_params}); got {theta.shape}.{hint}")
        return theta

    def _compute_logits(self, theta: ArrayLike, mdp: MDP | None) -> Array:
        """``z[..., S, A]``, which is ``-inf`` for an unavailable action."""
        theta = self.parameters(mdp, theta)
        shape = (*theta.shape[:-1], self.n_states, self.n_actions)
        require_memory("This batch of policies", 24 * math.prod(shape))
        logits = theta
        if self.features is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                logits = theta @ self.features.reshape(-1, self.n_params).T
            if not np.isfinite(logits).all():
                raise ValueError("theta is too large: features @ theta overflows.")
        logits = logits.reshape(shape)
        if self.offset is not None:
            logits += self.offset
        available = self._available if mdp is None else mdp.available
        return logits if np.asarray(available).all() else np.where(available, logits, -np.inf)

    def probabilities(self, theta: ArrayLike, mdp: MDP | None = None) -> Array:
        """``pi(a|s)``, as ``[..., S, A]``."""
        return compute_softmax(self._compute_logits(theta, mdp))

    def log_probabilities(self, theta: ArrayLike, mdp: MDP | None = None) -> Array:
        """``log pi(a|s)``, as ``[..., S, A]``; finite for an available action however improbable."""
        return compute_log_softmax(self._compute_logits(theta, mdp))

    def score(self, theta: ArrayLike, mdp: MDP | None = None) -> Array:
        """``psi(s, a) = features[s, a] - sum_b pi(b|s) features[s, b]``, as ``[..., S, A, K]``."""
        pi = self.probabilities(theta, mdp)
        require_memory(f"The scores of shape {(*pi.shape, self.n_params)}", 16 * pi.size * self.n_params)
        return centre_features(self._get_dense_features(), pi)

    def weighted_score(self, pi: Array, c: Array) -> Array:
        """``sum_{s,a} c[..., s, a] psi(s, a)``, as ``[..., K]``, without building the scores."""
        gradient = compute_logit_gradient(pi, c)
        gradient = gradient.reshape(*gradient.shape[:-2], self.n_states * self.n_actions)
        return gradient if self.features is None else gradient @ self.features.reshape(-1, self.n_params)


def require_model(mdp: object, policy: object) -> None:
    """Raise ``TypeError`` unless ``mdp`` is an ``MDP`` and ``policy`` an unmodified ``Softmax``."""
    require_mdp(mdp)
    if not isinstance(policy, Softmax):
        raise TypeError(f"policy must be a Softmax; got {type(policy).__name__}. See also evaluate_table.")
    for name in _FINAL_METHODS.split():
        if getattr(type(policy), name) is not getattr(Softmax, name):
            raise TypeError(
                f"{type(policy).__name__} overrides Softmax.{name}, but gradients and samplers use the "
                "softmax's own formulas. Put a temperature into features and a prior into offset, or pass "
                "your probabilities to evaluate_table."
            )


def validate_policy_table(name: str, mdp: MDP, table: ArrayLike) -> Array:
    """Action probabilities ``[..., S, A]``. The unused rows of terminal states are made uniform."""
    pi = mdp.per_state(name, table, axis=-2)
    if pi.shape[-2:] != mdp.R.shape:
        raise ValueError(f"{name} must have shape {mdp.R.shape}, states by actions; got {np.shape(table)}.")
    pi[..., mdp.is_terminal, :] = 1 / mdp.n_actions
    raise_on_invalid_entry(name, pi, (pi > 0) & ~mdp.available, "that action is unavailable in that state")
    return validate_distribution(name, pi, None)


def group_features(groups: Iterable[Hashable]) -> Array:
    """State-aggregation features ``phi[S, m]``: 1 where state ``s`` is in group ``g``, and 0 elsewhere.

    ``groups[s]`` is the label of state ``s``, a number or a string. Columns follow the sorted labels,
    numbers first.
    """
    labels = np.asarray(groups, dtype=object)
    if labels.ndim != 1 or not labels.size or not all(np.isscalar(x) and x == x for x in labels):
        raise ValueError(f"groups must be a flat list with one label for each state; got {groups!r:.80}.")
    distinct = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    column_of = {label: column for column, label in enumerate(distinct)}
    columns = np.array([column_of[label] for label in labels])
    require_memory(f"Features for {len(distinct):,} groups", 9 * len(columns) * len(distinct))
    return (columns[:, None] == np.arange(len(distinct))).astype(np.float64)
