"""Fixed points of an ODE whose field is a weighted sum of terms, such as an expected update."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from scipy import integrate
from scipy.sparse.linalg import LinearOperator, gmres

from acbook import limits
from acbook._numerics.least_squares import EPS, TOLERANCE
from acbook._numerics.ode import VectorField, iterate_steps
from acbook._numerics.stability import is_unstable
from acbook._numerics.subspace import Subspace, compute_row_scales
from acbook.models.validation import Array, NoAnswer, require_memory

SAMPLE_COUNT = 8  # random sums in an estimate of a magnitude
MIN_KRYLOV_SIZE = 100  # below it, a dense Jacobian takes fewer evaluations than GMRES
KRYLOV_DIMENSION = 100
MAX_KRYLOV_STEPS = 10_000
_SINGULAR = (
    "The critic's equations are singular, or too ill-conditioned for six digits in float64: there is no "
    "fixed point, the features are nearly dependent, or the effective horizon is too long."
)


def is_near_root(function: VectorField, x: Array, offsets: Array, rounding_error: Array) -> bool:
    """Whether no entry of ``function(x)`` exceeds its rounding error plus its change over ``offsets``."""
    value = function(x)
    change = np.zeros_like(value)
    for offset in offsets:
        change = np.maximum(change, abs(function(x + offset) - value))
        if np.any(abs(value) > 1e3 * change.max(initial=0) + rounding_error):
            return False
    return bool(np.all(abs(value) <= change + rounding_error))


@dataclass
class WeightedSum:
    """The field ``h(z) = sum_i weights[i] term_i(z)``."""

    weights: Array
    #: ``(z, weights[k, i]) -> [k, n]``.
    sum_terms: Callable[[Array, Array], Array]
    #: ``(z, weights[k, i], directions[k, n]) -> [k, n]``: exact directional derivatives.
    sum_derivatives: Callable[[Array, Array, Array], Array]
    #: The typical magnitude of each entry, near ``z``.
    compute_scales: VectorField

    def __call__(self, z: Array) -> Array:
        return self.sum_terms(z, self.weights[None])[0]

    def compute_jacobian(self, z: Array) -> Array:
        require_memory("The rule's Jacobian", 80 * len(z) ** 2)
        return self.sum_derivatives(z, self.weights[None], np.eye(len(z))).T

    @cached_property
    def _signed_weights(self) -> Array:
        """Sums with random signs show the magnitude of terms that cancel in ``h``."""
        require_memory("The rule's rounding errors", 24 * SAMPLE_COUNT * len(self.weights))
        return self.weights * np.random.default_rng(0).uniform(-2, 2, (SAMPLE_COUNT, len(self.weights)))

    def estimate_sensitivity(self, z: Array, scales: Array) -> Array:
        """The change in the terms of each entry of ``h`` when ``z`` moves by about ``scales``."""
        directions = scales * np.random.default_rng(1).uniform(-1, 1, (SAMPLE_COUNT, len(z)))
        return abs(self.sum_derivatives(z, self._signed_weights, directions)).mean(axis=0)

    def estimate_rounding_error(self, z: Array) -> Array:
        terms = abs(self.sum_terms(z, self._signed_weights)).mean(axis=0)
        return 4 * EPS * (terms + self.estimate_sensitivity(z, z))

    def invert_jacobian(self, z: Array, jacobian: Array) -> tuple[Array, Subspace]:
        """The inverse of ``-jacobian`` on its range, and that range, in which the ODE moves."""
        subspace = Subspace.from_columns(jacobian)
        if subspace.dimension < np.sum(jacobian.any(axis=1)) or not self.weights.all():
            # A direction that only terms of tiny weight determine is lost in rounding, and is not conserved.
            equal_weights = np.random.default_rng(0).uniform(0.9, 1.1, len(self.weights))
            generic = self.sum_derivatives(z, equal_weights[None], np.eye(len(z))).T
            if Subspace.from_columns(generic).dimension > subspace.dimension:
                raise NoAnswer(_SINGULAR)
        subspace = subspace.prefer_small_rows(jacobian * self.compute_scales(z))
        scales = self.compute_scales(z)[subspace.indices]
        M = -subspace.restrict(jacobian) * scales
        row_scales, inverse = compute_row_scales(M), np.zeros_like(jacobian)
        with suppress(np.linalg.LinAlgError):
            scaled_inverse = np.linalg.inv(M / row_scales)
            if EPS * abs(scaled_inverse).sum(axis=1).max(initial=0) < 100 * TOLERANCE:
                inverse[:, subspace.indices] = subspace.basis * scales @ scaled_inverse / row_scales.T
                return inverse, subspace
        raise NoAnswer(_SINGULAR)

    def _require_root(self, z: Array, estimate_error: VectorField) -> Array:
        """Return ``z`` if its residual is at rounding level and implies an error below ``TOLERANCE``."""
        residual, scales = abs(self(z)), self.compute_scales(z)
        rounding_error = self.estimate_rounding_error(z) + EPS * self.estimate_sensitivity(z, scales)
        is_root = np.all(residual <= 1e4 * rounding_error)
        if is_root and np.all(abs(estimate_error(residual + rounding_error)) <= TOLERANCE * scales):
            return z
        raise NoAnswer(_SINGULAR)

    def _solve_by_newton(self, z: Array, inverse: Array) -> Array:
        previous_norm = np.inf
        for _ in range(50):
            z = z + (step := inverse @ self(z))
            norm = abs(step / self.compute_scales(z)).max()
            if not EPS < norm < previous_norm / 2:
                break
            previous_norm = norm
        return self._require_root(z, abs(inverse).__matmul__)

    def _solve_by_gmres(self, z: Array) -> Array:
        """Solve an affine field without its Jacobian. It fails unless the solution is unique."""
        n, scales = len(z), self.compute_scales(z)
        sensitivity = self.estimate_sensitivity(z, scales)
        if self.sum_derivatives(z, np.ones((1, len(self.weights))), scales[None])[0, sensitivity == 0].any():
            raise NoAnswer(_SINGULAR)  # all the weights of some equation underflow
        row_scales = np.where(sensitivity > 0, sensitivity, 1)  # equilibrates the rows of rare states
        budget = iter(range(MAX_KRYLOV_STEPS if n > limits.MAX_DENSE_ROWS else n + 200))

        def apply_operator(v: Array) -> Array:
            if next(budget, None) is None:
                raise NoAnswer(_SINGULAR)
            return self.sum_derivatives(z, self.weights[None], scales * v[None])[0] / row_scales

        def solve_newton_system(residual: Array, rtol: float) -> Array:
            operator, norm = (
                LinearOperator((n, n), apply_operator, dtype=float),
                abs(residual / row_scales).max() or 1,
            )
            x, failed = gmres(operator, -residual / row_scales / norm, rtol=rtol, restart=KRYLOV_DIMENSION)
            if failed:
                raise NoAnswer(_SINGULAR)
            return scales * norm * x

        # Iterative refinement, until each equation holds to its own rounding error however small its terms.
        residual = self(z)
        while residual.any():
            z = z + solve_newton_system(residual, 1e-8)
            residual = self(z)
            residual *= abs(residual) > 100 * self.estimate_rounding_error(z) + 1e-305
        # With random factors the right-hand side lies outside the range of a singular operator.
        factors = np.random.default_rng(0).uniform(1, 2, n)
        return self._require_root(z, lambda bound: solve_newton_system(factors * bound, 1e-4))

    def find_affine_root(self, z: Array) -> Array:
        """The root of an affine field, stable or not. Conserved quantities keep their values at ``z``."""
        if len(z) >= MIN_KRYLOV_SIZE:
            with suppress(NoAnswer):
                return self._solve_by_gmres(z)
        self._require_dense_size(z, "GMRES found no unique fixed point")
        return self._solve_by_newton(z, self.invert_jacobian(z, self.compute_jacobian(z))[0])

    def find_nonlinear_root(self, start: Array) -> Array:
        """The limit of the ODE from ``start``: integrate until Newton's method converges to it."""
        self._require_dense_size(start, "The critic's expected update is not affine")
        scales = self.compute_scales(start)
        time_scale = 1 / ((self.estimate_sensitivity(start, scales) / scales).max() or 1)
        rtol, atol = 1e-8, 1e-11 * scales
        solver = integrate.LSODA(
            lambda _, z: self(z),
            0,
            start,
            1e40 * time_scale,
            rtol=rtol,
            atol=atol,
            jac=lambda _, z: self.compute_jacobian(z),
        )
        next_attempt = 0.0
        for _ in chain([solver], iterate_steps(solver, rtol, atol)):
            if solver.t >= next_attempt:
                next_attempt = max(3 * solver.t, 10 * time_scale)
                with suppress(NoAnswer):
                    if (root := self._find_attracting_root(solver.y)) is not None:
                        return root
        raise NoAnswer("The critic's ODE does not converge, or its limit is too ill-conditioned for float64.")

    def _find_attracting_root(self, z: Array) -> Array | None:
        """The root next to ``z``, if the linearisation holds up to it and the ODE does not leave it."""
        jacobian, scales = self.compute_jacobian(z), self.compute_scales(z)
        if not np.isfinite(jacobian).all():
            return None if self(z).any() else z
        inverse, subspace = self.invert_jacobian(z, jacobian)
        step = inverse @ self(z)
        if not np.all(abs(step) <= 1e-4 * scales):
            return None
        is_linear = np.all(abs(inverse @ self(z + step)) <= abs(step) / 10 + 1e-12 * scales)
        is_at_root = np.all(abs(step) <= 1e-13 * scales)
        if is_linear and (is_at_root or not is_unstable(subspace.restrict(jacobian))):
            return self._solve_by_newton(z, inverse)
        return None

    @staticmethod
    def _require_dense_size(z: Array, reason: str) -> None:
        if len(z) > limits.MAX_DENSE_ROWS:
            raise NoAnswer(
                f"{reason}, and its Jacobian would need a dense matrix of {len(z):,} rows; the limit is "
                f"{limits.MAX_DENSE_ROWS:,} (acbook.limits.MAX_DENSE_ROWS)."
            )
