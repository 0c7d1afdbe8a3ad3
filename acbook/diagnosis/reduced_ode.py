"""Integrate the actor's reduced ODE within a budget of mean-field evaluations."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import integrate

from acbook._numerics.ode import iterate_steps
from acbook.diagnosis.context import DiagnosisContext
from acbook.models.validation import Array, NoAnswer
from acbook.theory.td_solver import TDSolver

MAX_TIME = 1e8  # in units of the time in which an update as large as the reward range changes a logit by 1


class Destination(NamedTuple):
    """The computed trajectory of the reduced ODE. ODE time is the sum of the actor's step sizes."""

    #: The final point.
    theta: Array
    #: ODE times, from 0 to the final time.
    t: Array
    #: J, or the gain, at each of those times.
    J: Array
    #: Whether the final point is an interior equilibrium. If not, it need not be the limit.
    settled: bool
    #: Why the integration stopped.
    stopped: str


def integrate_reduced_ode(context: DiagnosisContext) -> Destination:
    """Integrate ``theta' = g(theta, w*(theta))`` until ``MAX_TIME``, the evaluation budget or a failure."""
    budget = context.get_evaluation_budget("Integrating the reduced ODE", 100)
    structure, theta, features = context.on_policy.structure, context.theta, context.policy.features
    feature_range = 1.0 if features is None else np.ptp(features[structure.updated], axis=1).max() or 1.0
    end_time = MAX_TIME / ((context.reward_range or 1) * feature_range**2)
    # The ODE is stiff near an interior equilibrium. LSODA handles that, at K evaluations for each Jacobian.
    method = integrate.LSODA if 10 * len(theta) <= budget else integrate.RK23
    rtol, atol = 1e-4, np.full(len(theta), 1e-5 / feature_range)
    solver = method(
        lambda _, x: TDSolver(structure, x).actor_update, 0, theta, end_time, rtol=rtol, atol=atol
    )
    points, stop_reason = [(0.0, context.compute_objective(context.tabular))], "the end time was reached"
    try:
        for _ in iterate_steps(solver, rtol, atol):
            if solver.status == "finished" or solver.nfev >= budget or solver.t > 1.3 * points[-1][0]:
                points.append((solver.t, context.compute_objective(TDSolver(structure, solver.y))))
                theta = solver.y.copy()
            if solver.status != "finished" and solver.nfev >= budget:
                stop_reason = f"the budget of {budget} evaluations was exhausted"
                break
    except NoAnswer as reason:
        if len(points) == 1:
            raise
        stop_reason = f"the next step failed ({str(reason).rstrip('.')})"
    is_equilibrium = False
    with suppress(NoAnswer):  # the test has size limits of its own
        is_equilibrium = TDSolver(structure, theta).is_equilibrium()
    t, J = np.transpose(points)
    return Destination(theta, t, J, is_equilibrium, stop_reason)
