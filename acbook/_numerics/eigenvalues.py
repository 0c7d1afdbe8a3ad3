"""Eigenvalues to six significant digits each, across many orders of magnitude."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from acbook.models.validation import Array, NoAnswer

type Spectrum = NDArray[np.complex128]


def compute_accurate_eigenvalues(M: Array, compute_inverse: Callable[[], Array]) -> Spectrum:
    """The eigenvalues of ``M[..., m, m]`` by increasing real part. The small ones come from the inverse.

    If ``compute_inverse`` raises ``NoAnswer``, those below 1e-14 of the largest are returned as 0.
    """
    z = _compute_sorted_by_modulus(M)
    if np.all(abs(z) >= 1e-6 * abs(z[..., -1:])):
        return np.sort(z)
    try:
        reciprocals = _compute_sorted_by_modulus(compute_inverse())[..., ::-1]
    except NoAnswer:
        return np.sort(z * (abs(z) > 1e-14 * abs(z[..., -1:])))
    from_inverse = 1 / np.where(reciprocals == 0, 1e-300, reciprocals)
    is_small = abs(from_inverse) < 1e8 * abs(from_inverse[..., :1])
    is_large = abs(z) > 1e-8 * abs(z[..., -1:])
    is_confirmed = abs(z[..., None] - from_inverse[..., None, :]).min(axis=-1) < 1e-6 * abs(z)
    if not np.all(is_small | is_large | is_confirmed):
        raise NoAnswer(
            "The eigenvalues of the TD matrix are too far apart for float64 to give the middle ones. "
            "Scale the features alike, or merge rarely sampled states."
        )
    return np.sort(np.where(is_small & ~is_large, from_inverse, z))


def _compute_sorted_by_modulus(M: Array) -> Spectrum:
    """The eigenvalues by increasing modulus. The QR algorithm is most accurate with large entries first."""
    order = np.argsort(-abs(np.einsum("...ii->...i", M)))
    M = np.take_along_axis(np.take_along_axis(M, order[..., None], -2), order[..., None, :], -1)
    z = np.linalg.eigvals(M).astype(np.complex128)  # the dtype of eigvals depends on NumPy's version
    return np.take_along_axis(z, np.argsort(abs(z)), -1)
