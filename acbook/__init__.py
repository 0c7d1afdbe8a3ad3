"""Exact and sampled actor-critic on finite MDPs."""

from importlib import import_module
from typing import TYPE_CHECKING

from acbook import examples, limits, rules
from acbook._compiler.errors import RuleError
from acbook.audit import AuditReport, audit_agent
from acbook.batched.advantages import VTrace, compute_gae, compute_group_advantages, compute_vtrace
from acbook.batched.collector import RolloutCollector
from acbook.batched.mlp import MLP
from acbook.batched.samples import GroupBatch, RolloutBatch, Samples
from acbook.batched.tables import compute_softmax
from acbook.diagnosis import diagnose
from acbook.exact.evaluation import (
    AverageEvaluation,
    Evaluation,
    evaluate,
    evaluate_average,
    evaluate_average_table,
    evaluate_table,
)
from acbook.exact.optimisation import AverageOptimum, Optimum, optimal, optimal_average
from acbook.models import MDP, Schedule, Softmax, group_features, two_time_scale
from acbook.models.choices import IID, Choices, Compatible, Episodes, RuleChoices, Sarsa
from acbook.models.rule_protocols import Parameters, Rule, Transition
from acbook.models.validation import NoAnswer
from acbook.sampled import Simulation, rollouts, sample_updates, simulate
from acbook.theory import (
    Estimator,
    Flow,
    FollowOn,
    MeanField,
    Tracking,
    actor_direction,
    bellman_residual,
    best_fit,
    bias_from_error,
    bias_from_residual,
    compatible_critic,
    estimator,
    fisher_matrix,
    follow_on_moments,
    mixing_time,
    natural_gradient,
    occupancy_ratios,
    optimal_baseline,
    sarsa_fixed_point,
    sarsa_system,
    state_law,
    td_bias_coefficient,
    td_eigenvalues,
    td_fixed_point,
    td_stationary_mean,
    td_system,
    update_weights,
    value_error,
    visit_score,
)
from acbook.theory.expected_update import ExpectedUpdate, compute_expected_update

__all__ = [
    "IID",
    "MDP",
    "MLP",
    "AuditReport",
    "AverageEvaluation",
    "AverageOptimum",
    "Choices",
    "Compatible",
    "Episodes",
    "Estimator",
    "Evaluation",
    "ExpectedUpdate",
    "Flow",
    "FollowOn",
    "GroupBatch",
    "MeanField",
    "NoAnswer",
    "Optimum",
    "Parameters",
    "RolloutBatch",
    "RolloutCollector",
    "Rule",
    "RuleChoices",
    "RuleError",
    "Samples",
    "Sarsa",
    "Schedule",
    "Simulation",
    "Softmax",
    "Tracking",
    "Transition",
    "VTrace",
    "actor_direction",
    "audit_agent",
    "bellman_residual",
    "best_fit",
    "bias_from_error",
    "bias_from_residual",
    "compatible_critic",
    "compute_expected_update",
    "compute_gae",
    "compute_group_advantages",
    "compute_softmax",
    "compute_vtrace",
    "diagnose",
    "estimator",
    "evaluate",
    "evaluate_average",
    "evaluate_average_table",
    "evaluate_table",
    "examples",
    "fisher_matrix",
    "follow_on_moments",
    "group_features",
    "limits",
    "mixing_time",
    "natural_gradient",
    "occupancy_ratios",
    "optimal",
    "optimal_average",
    "optimal_baseline",
    "rollouts",
    "rules",
    "sample_updates",
    "sarsa_fixed_point",
    "sarsa_system",
    "simulate",
    "state_law",
    "td_bias_coefficient",
    "td_eigenvalues",
    "td_fixed_point",
    "td_stationary_mean",
    "td_system",
    "two_time_scale",
    "update_weights",
    "value_error",
    "visit_score",
]

if TYPE_CHECKING:
    from acbook.notebook import check as check
    from acbook.notebook import draw as draw
    from acbook.notebook import explore as explore
else:  # hidden from type checkers, which would otherwise accept any attribute of the package

    def __getattr__(name):
        """Import ``acbook.notebook`` on first use, since it needs the ``lab`` extra."""
        if name in ("explore", "check", "draw"):
            return getattr(import_module("acbook.notebook"), name)
        raise AttributeError(f"module 'acbook' has no attribute {name!r}")
