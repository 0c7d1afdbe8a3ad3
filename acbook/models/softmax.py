"""Numerically stable softmax formulas, which stay accurate when one action has a probability near 1."""

import numpy as np

from acbook.models.validation import Array, Mask


def sum_over_actions(table: Array) -> Array:
    """``table.sum(axis=-1)``, which NumPy is slow to compute on a short axis."""
    return np.einsum("...a->...", table)


def maximise_over_actions(table: Array) -> Array:
    """``table.max(axis=-1)``, which NumPy is slow to compute on a short axis."""
    return table.reshape(-1, table.shape[-1]).T.copy().max(axis=0).reshape(table.shape[:-1])


def mark_most_probable_action(pi: Array) -> Mask:
    """A mask ``[..., S, A]`` of one most probable action in each state."""
    return np.arange(pi.shape[-1]) == pi.argmax(axis=-1)[..., None]


def compute_softmax(logits: Array) -> Array:
    """``exp(z[a]) / sum_b exp(z[b])`` over the last axis."""
    weights = np.exp(logits - maximise_over_actions(logits)[..., None])
    return weights / sum_over_actions(weights)[..., None]


def compute_log_softmax(logits: Array) -> Array:
    """``z[a] - log sum_b exp(z[b])``. The largest term is excluded from the sum, for ``log1p``."""
    logits = logits - maximise_over_actions(logits)[..., None]
    is_largest = logits == 0
    remainder = sum_over_actions(np.where(is_largest, 0, np.exp(logits))) + (is_largest.sum(axis=-1) - 1)
    return logits - np.log1p(remainder)[..., None]


def centre_features(features: Array, pi: Array) -> Array:
    """``features[s, a] - sum_b pi(b|s) features[s, b]``, via differences from the most probable action."""
    differences = features - features[np.arange(len(features)), pi.argmax(axis=-1)][..., None, :]
    differences -= pi[..., None, :] @ differences
    return differences


def compute_logit_gradient(pi: Array, c: Array) -> Array:
    """The gradient of ``sum_a c[a] log pi[a]`` by the logits, which is ``c - pi sum_a c[a]``."""
    gradient = c - pi * sum_over_actions(c)[..., None]
    if (is_dominant := pi > 0.99).any():  # a state's entries sum to 0, which gives this one without 1 - pi
        others = sum_over_actions(np.where(is_dominant, 0, gradient))
        gradient = np.where(is_dominant, -others[..., None], gradient)
    return gradient


def compute_tabular_score_norms(pi: Array) -> Array:
    """``|psi(s, a)|^2 = 1 - 2 pi(a|s) + sum_b pi(b|s)^2`` for a tabular policy."""
    is_most_probable = mark_most_probable_action(pi)
    others = np.where(is_most_probable, 0, pi)  # their sum is 1 - pi with no cancellation
    smallest_norm = (sum_over_actions(others) ** 2 + sum_over_actions(others**2))[..., None]
    return np.where(is_most_probable, smallest_norm, 1 - 2 * others + sum_over_actions(pi**2)[..., None])
