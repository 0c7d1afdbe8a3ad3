"""Initial-value problems for an autonomous ODE, within a bounded number of solver steps."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import ArrayLike
from scipy import integrate

from acbook import limits
from acbook.models.validation import Array, NoAnswer, require_memory, to_finite_array

VectorField = Callable[[Array], Array]
#: Keywords of ``scipy.integrate.solve_ivp``.
SolverOptions = Mapping[str, Any]
STAGE_COUNT = 24
MAX_COLLOCATION_VARIABLES = 8  # Newton's matrix has STAGE_COUNT rows for each
MAX_IMPLICIT_VARIABLES = 200  # LSODA handles stiffness, but estimates a dense Jacobian to do so
STALL_WINDOW = 500  # steps


def iterate_steps(
    solver: integrate.OdeSolver, rtol: Array | float, atol: Array
) -> Iterator[integrate.OdeSolver]:
    """Yield ``solver`` after each step. Raise :class:`NoAnswer` if it fails, diverges or stalls.

    It stalls if its steps move the solution by little more than the tolerance, too slowly to finish.
    """
    window_start, distance = solver.t, 0.0
    for step_count in range(1, limits.MAX_ODE_STEPS + 1):
        previous = solver.y.copy()
        if message := solver.step():
            raise NoAnswer(f"The ODE solver failed at time {solver.t:g}: {message}")
        if not abs(solver.y).max() <= 1e100:
            raise NoAnswer(f"The ODE diverges: a parameter exceeds 1e100 at time {solver.t:g}.")
        yield solver
        if solver.status == "finished":
            return
        distance += (abs(solver.y - previous) / (atol + rtol * abs(previous) + 1e-300)).max()
        if step_count % STALL_WINDOW == 0:
            reachable_duration = (solver.t - window_start) * limits.MAX_ODE_STEPS / STALL_WINDOW
            is_stalled = distance < 20 * STALL_WINDOW or reachable_duration < 1e-9 * solver.t
            if is_stalled and solver.t + reachable_duration < solver.t_bound:
                break
            window_start, distance = solver.t, 0.0
    raise NoAnswer(
        f"The ODE would need more than {limits.MAX_ODE_STEPS:,} solver steps (acbook.limits.MAX_ODE_STEPS); "
        f"it reached time {solver.t:g}. Solvers stall where the expected update is discontinuous, as with "
        "np.sign: use a smooth function such as np.tanh. Otherwise raise rtol or shorten times."
    )


def solve_ode(
    field: VectorField, start: Array, times: ArrayLike, bounds: Array, options: SolverOptions, max_batch: int
) -> tuple[Array, Array]:
    """The times and the solution ``[..., time, :]``, projected onto the box ``bounds = (low, high)``.

    ``field`` may be called on up to ``max_batch`` points at once.
    """
    t, (low, high) = to_finite_array("times", times, (None,)), bounds
    if not len(t) or t[0] < 0 or t[-1] == 0 or (np.diff(t) <= 0).any():
        raise ValueError(f"times must increase, from 0 or later to a time after 0; got {t}.")
    require_memory(f"The solution at {len(t):,} times", 8 * len(t) * (4 * start.size + 2))
    options = {"rtol": 1e-8, "atol": 1e-10, **options}

    def compute_projected_field(_: float, flat: Array) -> Array:
        x = flat.reshape(start.shape).clip(low, high)
        velocity = field(x)
        return np.where(np.where(velocity > 0, x >= high, x <= low), 0, velocity).ravel()

    def sample_solution(solver: integrate.OdeSolver) -> Array:
        path, begin = np.empty((start.size, len(t))), 0
        for _ in iterate_steps(solver, options["rtol"], options["atol"]):
            end = np.searchsorted(t, solver.t, side="right")
            for first in range(begin, end, 1000):  # an interpolant allocates a row of powers for each time
                chunk = slice(first, min(first + 1000, end))
                path[:, chunk] = solver.dense_output()(t[chunk])
            begin = int(end)
        path[:, t == 0] = start.reshape(-1, 1)
        return path.reshape(*start.shape, -1).mT.clip(low, high)

    is_small = start.ndim == 1 and start.size <= min(MAX_COLLOCATION_VARIABLES, max_batch // STAGE_COUNT - 1)
    if is_small and options.keys() == {"rtol", "atol"} and np.isinf(bounds).all():
        try:
            return t, sample_solution(RadauCollocation(field, start, t[-1], **options))
        except NoAnswer:
            pass  # the field is not smooth or the solution diverges, and LSODA determines which
    method = options.pop("method", "LSODA" if start.size <= MAX_IMPLICIT_VARIABLES else "RK45")
    solver_class = getattr(integrate, method, None) if isinstance(method, str) else method
    if not (isinstance(solver_class, type) and issubclass(solver_class, integrate.OdeSolver)):
        raise ValueError(f"method must be a solver of scipy.integrate.solve_ivp; got {method!r}.")
    is_explicit = solver_class in (integrate.RK23, integrate.RK45, integrate.DOP853)
    require_memory("The ODE solver", 8 * start.size * (30 if is_explicit else 8 * start.size))
    return t, sample_solution(solver_class(compute_projected_field, 0, start.ravel(), t[-1], **options))


@cache
def _build_radau_matrices() -> tuple[Array, Array]:
    """For the Radau nodes on [0, 1]: the matrix that integrates from 0 to each node, and the matrix that maps
    the displacements at the nodes to Legendre coefficients."""
    nodes = legendre.legroots([0] * (STAGE_COUNT - 1) + [-1, 1]).real
    integrals = legendre.legint(np.linalg.inv(legendre.legvander(nodes, STAGE_COUNT - 1)), lbnd=-1, scl=0.5)
    fit = np.linalg.inv(legendre.legvander(np.append(-1, nodes), STAGE_COUNT))[:, 1:]
    return legendre.legval(nodes, integrals).T.astype(float), fit.astype(float)


class RadauCollocation(integrate.OdeSolver):
    """A high-order implicit Radau method, for a smooth field that evaluates a batch at little extra cost.

    It takes tens of steps where LSODA evaluates thousands of points one at a time.
    """

    t: float
    y: Array

    def __init__(self, field: VectorField, start: Array, end_time: float, rtol: Array, atol: Array) -> None:
        super().__init__(lambda _, x: field(x), 0.0, start, end_time, vectorized=False)
        self._field, self._rtol, self._atol = field, rtol, atol
        self._step_size, self._max_growth = end_time / 16, 3.0
        self._attempts = iter(range(limits.MAX_ODE_STEPS // STAGE_COUNT))

    def _solve_stages(self, step_size: float, tolerance: Array) -> Array | None:
        """The displacement at each node, by Newton's method; ``None`` if that does not converge."""
        A, n = step_size * _build_radau_matrices()[0], self.n
        displacement, previous_norm = np.zeros((STAGE_COUNT, n)), np.inf
        for _ in range(9):
            x = self.y + displacement
            increments = 1e-7 * (abs(x) + 1e6 * tolerance)
            values = self._field(x + np.eye(n + 1, n)[:, None] * increments)
            jacobians = ((values[:n] - values[n]) / increments.T[..., None]).T  # [output, node, input]
            matrix = np.eye(STAGE_COUNT * n) - (A[:, None, :, None] * jacobians).reshape(STAGE_COUNT * n, -1)
            correction = np.linalg.solve(matrix, (A @ values[n] - displacement).ravel()).reshape(-1, n)
            displacement, norm = displacement + correction, abs(correction / tolerance).max()
            if norm <= 0.1 or norm**2 <= 0.01 * previous_norm < np.inf:  # the next would be negligible
                return displacement
            if not norm < 2 * previous_norm:
                break
            previous_norm = norm
        return None

    def _step_impl(self) -> tuple[bool, str | None]:
        tolerance = self._atol + self._rtol * abs(self.y)
        for _ in self._attempts:
            end_time, error = min(self.t + self._step_size, self.t_bound), np.inf
            if (step_size := end_time - self.t) < 1e-12 * self.t_bound + 1e-6 * self.t:
                break
            try:
                with np.errstate(all="ignore"):
                    stages = self._solve_stages(step_size, tolerance + 1e-3 * self._rtol * abs(self.y).max())
            except ValueError:  # a trial point may lie outside the field's domain
                stages = None
            if stages is not None:
                series = _build_radau_matrices()[1] @ stages
                error = (abs(series[-2:]).sum(axis=0) / (tolerance + self._rtol * abs(stages).max(0))).max()
            growth = np.clip(0.85 * (error + 1e-30) ** (-1.5 / STAGE_COUNT), 0.6, self._max_growth)
            self._step_size = step_size * float(growth)
            self._max_growth = min(self._max_growth * 1.1, 3) if error <= 1 else 1
            if stages is not None and error <= 1:
                series[0] += self.y
                self._series, self.t, self.y = series, end_time, self.y + stages[-1]
                return True, None
        return False, "The step size is too small."

    def _dense_output_impl(self) -> VectorField:
        start_time, step_size = self.t_old, self.t - self.t_old
        return lambda t: (
            (legendre.legvander(2 * (t - start_time) / step_size - 1, STAGE_COUNT) @ self._series).T
        )
