"""Exact theory of actor-critic on any finite MDP: expected updates, fixed points, covariances and stability.

``**choices`` are the keywords of ``simulate``: see :class:`acbook.models.choices.Choices`. Under
average reward the gain is given as ``gain``, or last in ``w``, and is otherwise 0.
"""

from acbook.theory.actor import (
    actor_direction,
    bellman_residual,
    bias_from_error,
    bias_from_residual,
    visit_score,
)
from acbook.theory.critics import (
    best_fit,
    compatible_critic,
    fisher_matrix,
    natural_gradient,
    sarsa_fixed_point,
    sarsa_system,
    td_eigenvalues,
    td_fixed_point,
    td_system,
    value_error,
)
from acbook.theory.distributions import (
    FollowOn,
    follow_on_moments,
    mixing_time,
    occupancy_ratios,
    state_law,
    update_weights,
)
from acbook.theory.dynamics import Flow, MeanField, Tracking
from acbook.theory.estimators import Estimator, estimator, optimal_baseline
from acbook.theory.noise import td_bias_coefficient, td_stationary_mean

__all__ = [
    "Estimator",
    "Flow",
    "FollowOn",
    "MeanField",
    "Tracking",
    "actor_direction",
    "bellman_residual",
    "best_fit",
    "bias_from_error",
    "bias_from_residual",
    "compatible_critic",
    "estimator",
    "fisher_matrix",
    "follow_on_moments",
    "mixing_time",
    "natural_gradient",
    "occupancy_ratios",
    "optimal_baseline",
    "sarsa_fixed_point",
    "sarsa_system",
    "state_law",
    "td_bias_coefficient",
    "td_eigenvalues",
    "td_fixed_point",
    "td_stationary_mean",
    "td_system",
    "update_weights",
    "value_error",
    "visit_score",
]
