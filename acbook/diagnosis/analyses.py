"""The lines of the report. Each analysis sets its fields of the report and returns the line's text."""

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg import norm  # unlike NumPy's, it does not underflow

from acbook import theory
from acbook._numerics.least_squares import EPS, TINY
from acbook.diagnosis.context import DiagnosisContext
from acbook.diagnosis.reduced_ode import integrate_reduced_ode
from acbook.diagnosis.report import Report
from acbook.exact.chain import compute_next_values
from acbook.exact.optimisation import optimal_average
from acbook.models.validation import Array, NoAnswer
from acbook.theory.critics import compute_eigenvalues
from acbook.theory.estimators import Estimator
from acbook.theory.td_solver import TDSolver


def analyse_objective(context: DiagnosisContext, report: Report) -> str:
    report.J = context.compute_objective(context.tabular)
    meaning = "the long-run average reward" if context.is_average else "the expected return"
    return f"{report.J:.4g} is {context.objective_name}, {meaning}."


def analyse_optimum(context: DiagnosisContext, report: Report) -> str:
    report.best_J = optimal_average(context.reachable_mdp).gain if context.is_average else context.optimum.J
    text = f"{report.best_J:.4g} is the maximum over all policies, in the actor's policy class or not."
    if report.J is None or context.reward_range:
        return text
    return f"{text} Every policy is optimal: all reachable mean rewards are equal."


def analyse_actor(context: DiagnosisContext, report: Report) -> str:
    report.true_direction = context.tabular.actor_update
    report.actor_direction = context.on_policy.actor_update
    report.cosine, text = _compare_with_gradient(context, context.on_policy, "At the TD fixed point")
    definition = "the gradient" if context.is_average else "∇J divided by the effective horizon"
    return f"{text} The true update is {definition}."


def analyse_single_trajectory(context: DiagnosisContext, report: Report) -> str:
    solver, true_update = context.build_solver(None, sampling="unbroken"), context.tabular.actor_update
    if _has_direction(context.tabular):
        report.unbroken_error = float(norm(solver.actor_update - true_update) / norm(true_update))
    condition = "With exact values and states from the stationary distribution"
    report.unbroken_cosine, text = _compare_with_gradient(context, solver, condition)
    return f"{text} Its relative error is {round(report.unbroken_error or 0, 3):.3g}."


def _has_direction(solver: TDSolver) -> bool:
    """Whether the expected update is far enough above its rounding error to have a direction."""
    return bool(norm(solver.actor_update) > max(1e5 * norm(solver.actor_update_error), 1e10 * TINY))


def _compare_with_gradient(context: DiagnosisContext, solver: TDSolver, condition: str) -> tuple[float, str]:
    update, true_update = solver.actor_update, context.tabular.actor_update
    zero = "zero, or too close to its rounding error to have a direction"
    if not _has_direction(context.tabular):
        size = f"has norm {norm(update):.3g}" if _has_direction(solver) else "is too"
        raise NoAnswer(f"The gradient is {zero}. The expected update {size}.")
    if not _has_direction(solver):
        raise NoAnswer(f"The expected update is {zero}. The gradient is not zero.")
    cosine = float(np.clip((update / norm(update)) @ (true_update / norm(true_update)), -1, 1))
    effect = {1: "raises", 0: "neither raises nor lowers", -1: "lowers"}[int(np.sign(round(cosine, 6)))]
    ratio = norm(update) / norm(true_update)
    text = f"Cosine {cosine:z.3f} to the gradient. {condition}, the expected update {effect} "
    return cosine, f"{text}{context.objective_name}. Its norm is {ratio:.3g} times the true update's."


def analyse_critic_error(context: DiagnosisContext, report: Report) -> str:
    solver, qualifier = context.on_policy, ", up to a constant" if context.is_average else ""
    d, values, critic_values = solver.state_distribution, solver.v, solver.compute_values(None)
    rounding = 1e3 * EPS * norm(np.sqrt(d) * critic_values)
    if context.is_average:
        values, critic_values = values - d @ values, critic_values - d @ critic_values
    report.state_law, report.values, report.critic_values = d, values, critic_values
    errors = np.sqrt(d) * abs(critic_values - values)
    report.critic_error = report.best_fit_error = float(norm(errors))
    if report.critic_error <= rounding:
        return f"0 to rounding. The TD fixed point has the true values of the sampled states{qualifier}."
    problem = context.mdp, context.policy, context.theta, context.phi
    best_weights = theory.best_fit(*problem, objective=context.objective)
    report.best_fit_error = float(theory.value_error(*problem, best_weights, objective=context.objective))
    return (
        f"{report.critic_error:.3g} is the root mean square value error of the TD fixed point{qualifier}. "
        f"State {_format_argmax(context, errors)} contributes the most. The least-squares fit has error "
        f"{report.best_fit_error:.3g}, and w = 0 has {norm(np.sqrt(d) * values):.3g}."
    )


def _format_argmax(context: DiagnosisContext, x: Array) -> str:
    """The quoted name of the state where ``x`` is largest. A tie is broken alphabetically."""
    return f"'{min(context.mdp.state_names[s] for s in np.flatnonzero(x >= x.max() * (1 - 1e-6)))}'"


def analyse_on_policy_stability(context: DiagnosisContext, report: Report) -> str:
    report.stable_on_policy, text = _analyse_stability(context, context.on_policy)
    return text


def analyse_off_policy_stability(context: DiagnosisContext, report: Report) -> str:
    report.stable_off_policy, text = _analyse_stability(context, context.off_policy)
    return text if report.stable_off_policy else f"{text} Under discounting, emphatic TD is stable."


def _analyse_stability(context: DiagnosisContext, solver: TDSolver) -> tuple[bool, str]:
    is_off_policy, visited = solver.method.is_off_policy, solver.structure.visited  # raises for a multichain
    if context.phi is None and not (context.is_average and is_off_policy):
        condition = "under discounting" if is_off_policy else "on-policy"
        return True, f"Stable, as tabular TD always is {condition}."
    if context.phi is not None and not (context.is_average or context.phi[visited].any()):
        return True, "Stable, since w is constant: every feature is 0 in every sampled state."
    try:
        solver.require_nonsingular_matrix()
        rate = compute_eigenvalues(solver)[0].real
    except NoAnswer as reason:
        if is_off_policy:
            raise
        return True, f"Stable, as on-policy TD always is. Its convergence rate is unknown. {reason}"
    verdict = "Stable. The slowest mode decays" if rate > 0 else "Unstable. The fastest mode grows"
    return bool(rate > 0), f"{verdict} at the rate {abs(rate):.3g} β a step, in expectation."


def analyse_off_policy_actor(context: DiagnosisContext, report: Report) -> str:
    fixed_point = "unstable TD fixed point" if report.stable_off_policy is False else "TD fixed point"
    condition = f"With the behaviour policy's states, importance-sampling ratios and the {fixed_point}"
    report.off_policy_cosine, text = _compare_with_gradient(context, context.off_policy, condition)
    return text


def analyse_monte_carlo_variance(context: DiagnosisContext, report: Report) -> str:
    if context.is_average:
        raise NoAnswer("Under average reward there is no return to sample.")
    solver = context.tabular
    estimator = Estimator(solver, solver.advantage.delta, solver.gamma, None, solver.v)
    report.monte_carlo_variance = float(estimator.variance)
    return _format_variance(solver, report.monte_carlo_variance, "the return")


def analyse_td_variance(context: DiagnosisContext, report: Report) -> str:
    solver, mdp = context.on_policy, context.mdp
    report.td_variance = float(Estimator(solver, solver.fixed_point_errors.delta, 0, None, None).variance)
    if context.is_average:  # a reset draws an initial state, whose value adds variance
        v, termination = solver.compute_values(None), compute_next_values(mdp, mdp.is_terminal.astype(float))
        reset_weight = (solver.pair_weights * solver.psi_squared * termination).sum()
        report.td_variance += float(reset_weight * (mdp.start @ (v - mdp.start @ v) ** 2))
    return _format_variance(solver, report.td_variance, "the TD error")


def _format_variance(solver: TDSolver, variance: float, weight_name: str) -> str:
    text = f"{variance:.3g}, for one sample of the score function times {weight_name}."
    if not _has_direction(solver):
        return text
    batch_size = np.ceil((1 - 1e-6) * variance / norm(solver.actor_update) / norm(solver.actor_update))
    if batch_size <= 1:
        return f"{text} One sample has a signal-to-noise ratio of at least 1."
    return f"{text} About {_format_number(batch_size)} independent samples give a signal-to-noise ratio of 1."


def _format_number(x: float) -> str:
    return f"{float(f'{x:.2g}'):,g}"


def analyse_mixing_time(context: DiagnosisContext, report: Report) -> str:
    report.mixing_time = theory.mixing_time(context.mdp, context.policy, context.theta)
    name = "chain of consecutive episodes" if context.mdp.is_terminal[context.reachable].any() else "chain"
    if report.mixing_time == math.inf:
        return f"Infinite. The {name} is periodic, so it does not converge to its stationary distribution."
    text = (
        f"{report.mixing_time:,.6g}. After that many steps from any reachable state, the {name} is within "
        "1/4 of its stationary distribution in total variation."
    )
    return f"{text} Closer samples may be strongly correlated." if report.mixing_time > 1 else text


def analyse_critical_ratio(context: DiagnosisContext, report: Report) -> str:
    if not context.on_policy.is_equilibrium():
        raise NoAnswer("θ is not an interior equilibrium.")
    context.get_evaluation_budget("The Jacobian", 6 * context.policy.n_params)
    mean_field = theory.MeanField(context.mdp, context.policy, context.phi, objective=context.objective)
    report.critical_ratio = ratio = mean_field.critical_ratio(context.theta)
    premise = "θ is an equilibrium of the on-policy updates"
    if ratio == 0:
        return f"0. {premise}, and is unstable however small the step-size ratio α/β is."
    if ratio == math.inf:
        return f"Infinite. {premise}, and no step-size ratio α/β makes it linearly unstable."
    return f"{ratio:.4g}. {premise}, and becomes unstable as the step-size ratio α/β rises past this value."


def analyse_reduced_ode(context: DiagnosisContext, report: Report) -> str:
    if report.critical_ratio is not None:
        raise NoAnswer("θ is an equilibrium, so the solution of the reduced ODE is constant.")
    report.destination = path = integrate_reduced_ode(context)
    text = f"On-policy, in the two-timescale limit, {context.objective_name} goes "
    text += f"from {path.J[0]:.4g} to {path.J[-1]:.4g}."
    text += "" if report.best_J is None else f" The optimum is {report.best_J:.4g}."
    remaining = abs(path.J - path.J[-1])
    if remaining[0] > max(1e-9 * abs(path.J[0]), 1e-4 * np.ptp(path.J)):
        settling_time = path.t[np.flatnonzero(remaining > remaining[0] / 10)[-1] + 1]
        text += f" At most 10% of that change remains after ODE time Σα = {_format_number(settling_time)}."
    text += f" Integration stopped at Σα = {_format_number(path.t[-1])}, because {path.stopped}."
    if path.settled:
        return f"{text} That is an interior equilibrium; diagnose destination.theta for its critical ratio."
    return f"{text} θ need not have converged: it may be diverging, on a plateau or on a limit cycle."


def analyse_distribution_mismatch(context: DiagnosisContext, report: Report) -> str:
    optimum, mu = context.optimal_evaluation, context.mdp.start
    eta = context.tabular.compute_occupancy(context.tabular.pi)
    if (uncovered := optimum.visits * (mu == 0)).any():
        report.distribution_mismatch = report.mismatch = math.inf
        text = (
            f"Infinite. An optimal policy visits state {_format_argmax(context, uncovered)}, which has "
            "initial probability 0, so ‖d*/μ‖∞ gives no gradient-domination bound."
        )
    else:
        ratios = optimum.visits[mu > 0] / mu[mu > 0]
        report.distribution_mismatch = float(ratios.max() / optimum.horizon)
        report.mismatch = float(norm(ratios))
        text = (
            f"{report.distribution_mismatch:.3g} is ‖d*/μ‖∞, an optimal policy's occupancy measure over the "
            "initial-state distribution. For a tabular actor, J* − J ≤ C_μ ‖∇J‖ / p_min. The "
            f"gradient-domination constant C_μ is {report.mismatch:.3g}, and p_min is the least probability "
            "that the actor gives to that policy's actions."
        )
    ratios = optimum.visits / np.maximum(eta, TINY)
    state_name = _format_argmax(context, ratios)
    if eta[ratios.argmax()] < TINY:
        raise NoAnswer(f"This policy's occupancy of state {state_name} underflows in float64.")
    report.visit_mismatch = float(ratios.max())
    return f"{text} The largest occupancy ratio η*/η is {report.visit_mismatch:.3g}, at state {state_name}."


def analyse_transfer_error(context: DiagnosisContext, report: Report) -> str:
    eta, solver = context.optimal_evaluation.visits, context.tabular
    if context.policy.features is None:
        report.transfer_error = 0.0
        return "0. A tabular actor's compatible critic equals the advantage in every state."
    pairs, advantage = (np.arange(len(eta)), context.optimum.actions), solver.advantage
    solver.require_accuracy(advantage.rounding, advantage.size, everywhere=True)
    residual = advantage.mean - solver.psi @ solver.fit_compatible_weights(advantage.mean)
    total_error, gap = eta @ residual[pairs], eta @ advantage.mean[pairs]
    report.transfer_error = float(total_error / eta.sum())
    if abs(total_error) <= 100 * (eta @ (advantage.rounding + 1e-10 * abs(advantage.mean))[pairs]):
        return "0 to rounding. The compatible critic accounts for the whole optimality gap."
    return (
        f"{report.transfer_error:.3g} is the mean, under an optimal policy's occupancy measure, of the "
        "advantage less the compatible critic's estimate. Times that policy's effective horizon it is "
        f"{total_error:.3g}, the part of the optimality gap of {gap:.3g} that the critic misses."
    )


_CRITIC_FIELDS = ["critic_error", "best_fit_error", "state_law", "values", "critic_values"]
_MISMATCH_FIELDS = ["distribution_mismatch", "mismatch", "visit_mismatch"]
#: Each line's title, its chapters (discounted, average reward), the fields that it sets, and its analysis.
ANALYSES: list[tuple[str, tuple[int, int], list[str], Callable[[DiagnosisContext, Report], str]]] = [
    ("Objective", (1, 15), ["J"], analyse_objective),
    ("Optimum", (1, 16), ["best_J"], analyse_optimum),
    ("Expected actor update", (6, 6), ["true_direction", "actor_direction", "cosine"], analyse_actor),
    ("Single trajectory", (4, 16), ["unbroken_error", "unbroken_cosine"], analyse_single_trajectory),
    ("Critic error", (5, 5), _CRITIC_FIELDS, analyse_critic_error),
    ("On-policy stability", (5, 5), ["stable_on_policy"], analyse_on_policy_stability),
    ("Off-policy stability", (14, 14), ["stable_off_policy"], analyse_off_policy_stability),
    ("Off-policy actor", (13, 13), ["off_policy_cosine"], analyse_off_policy_actor),
    ("Monte Carlo variance", (3, 3), ["monte_carlo_variance"], analyse_monte_carlo_variance),
    ("TD variance", (3, 3), ["td_variance"], analyse_td_variance),
    ("Mixing time", (12, 12), ["mixing_time"], analyse_mixing_time),
    ("Critical ratio", (11, 11), ["critical_ratio"], analyse_critical_ratio),
    ("Reduced ODE", (10, 10), ["destination"], analyse_reduced_ode),
    ("Distribution mismatch", (18, 18), _MISMATCH_FIELDS, analyse_distribution_mismatch),
    ("Transfer error", (19, 19), ["transfer_error"], analyse_transfer_error),
]
