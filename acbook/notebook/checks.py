"""Compare a computed value with a theorem's, and print one machine-independent line."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from acbook._jupyter import is_live_kernel
from acbook.models.validation import Array, to_float_array

STANDARD_ERROR_COUNT = 5
MIN_RUN_COUNT = 16
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-8, 1e-10


def check(
    claim: str,
    value: ArrayLike,
    expected: ArrayLike | None = None,
    *,
    rejects: Mapping[str, ArrayLike] | None = None,
    remainder: Mapping[str, ArrayLike] | None = None,
) -> None:
    """Print one line if a claim holds, and raise ``AssertionError`` if not. NaN never passes.

    Use it for what a theorem says of any model. For the numbers of one example, see ``check_example``.

    :param claim: the claim, in words.
    :param value: the computed number or array; with no ``expected``, a condition that must be all true.
    :param expected: the theorem's value. The default tolerance is 1e-8 relative plus 1e-10 absolute.
    :param rejects: ``{name: wrong value}``. It makes the check a sampled one: the first axis of ``value``
        indexes independent runs. Their mean must be within 5 standard errors of ``expected`` in every
        entry, and further than that from each wrong value in some entry. In a live notebook, a wrong
        value that cannot be ruled out is reported without raising.
    :param remainder: ``{name: bound}`` for each error term of an asymptotic or approximate claim.
    """
    if expected is None:
        condition = np.asarray(value)
        if condition.dtype != bool or condition.size == 0 or rejects is not None or remainder is not None:
            raise TypeError(f"{claim}: with expected=None, give only a non-empty boolean value, as in a < b.")
        if not condition.all():
            raise AssertionError(f"{claim}: false{_locate_failure(~condition)[1]}.")
        print(f"✓ {claim}")
        return

    value, margin, margin_names = to_float_array("value", value), np.zeros(()), []
    if value.size == 0:
        raise ValueError(f"{claim}: value must not be empty; got shape {value.shape}.")
    if rejects is not None:
        if value.ndim == 0 or len(value) < MIN_RUN_COUNT:
            raise ValueError(f"{claim}: value needs {MIN_RUN_COUNT} or more runs; got shape {value.shape}.")
        if not np.isfinite(value).all():
            raise AssertionError(f"{claim}: value is not finite{_locate_failure(~np.isfinite(value))[1]}.")
        margin = STANDARD_ERROR_COUNT * value.std(axis=0, ddof=1) / np.sqrt(len(value))
        value = np.asarray(value.mean(axis=0))
        margin_names.append(f"{STANDARD_ERROR_COUNT} standard errors")
    for name, bound in _validate_mapping("remainder", remainder, value.shape).items():
        if (bound < 0).any():
            raise ValueError(f"{claim}: remainder[{name!r}] must be non-negative; got {bound.min():.3g}.")
        margin = margin + bound
        margin_names.append(name)

    def compute_tolerance(target: Array) -> Array:
        return margin + ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * np.where(np.isinf(target), 0, abs(target))

    def is_close(target: Array) -> NDArray[np.bool_]:
        with np.errstate(invalid="ignore"):  # equal infinities agree
            return np.asarray((value == target) | (abs(value - target) <= compute_tolerance(target)))

    expected = _validate_shape("expected", expected, value.shape)
    alternatives = _validate_mapping("rejects", rejects, value.shape)
    fitting_names = [name for name, alternative in alternatives.items() if is_close(alternative).all()]
    if not is_close(expected).all():
        targets = np.broadcast_to(expected, value.shape)
        index, location = _locate_failure(~is_close(expected))
        raise AssertionError(
            f"{claim}: mismatch{location}: got {value[index]:.10g}, expected {targets[index]:.10g}, "
            f"tolerance {compute_tolerance(targets)[index]:.3g} ({' + '.join(margin_names) or 'rounding'})."
            + "".join(f" The value agrees with rejects[{name!r}]." for name in fitting_names)
        )
    if fitting_names and not is_live_kernel():
        tolerance = compute_tolerance(alternatives[fitting_names[0]]).max()
        raise AssertionError(
            f"{claim}: cannot rule out rejects[{fitting_names[0]!r}] at a tolerance of up to {tolerance:.3g}."
        )
    verdicts = [f"within {' + '.join(margin_names)}" if margin_names else "exact"]
    if rejected_names := [name for name in alternatives if name not in fitting_names]:
        verdicts.append(f"rules out {' and '.join(rejected_names)}")
    if fitting_names:
        verdicts.append(f"with these numbers, too close to rule out {' or '.join(fitting_names)}")
    print(f"✓ {claim}: {_format_values(expected)} ({'; '.join(verdicts)})")


def check_example(
    claim: str,
    value: ArrayLike,
    expected: ArrayLike | None = None,
    *,
    rejects: Mapping[str, ArrayLike] | None = None,
    remainder: Mapping[str, ArrayLike] | None = None,
) -> None:
    """As :func:`check`, for a claim about the book's own numbers, which a reader may change.

    In a live notebook a failure prints one line, and execution continues. Anywhere else it raises.
    """
    try:
        check(claim, value, expected, rejects=rejects, remainder=remainder)
    except (AssertionError, ValueError) as error:  # an edited model can also change a shape
        if not is_live_kernel():
            raise
        reason = str(error).removeprefix(f"{claim}: ")
        print(f"≠ {claim}: true of the book's numbers, but not of these; {reason}")


def _locate_failure(failed: NDArray[np.bool_]) -> tuple[tuple[int, ...], str]:
    """Return the first true index of ``failed``, and a description that is empty for a single entry."""
    index = np.argwhere(failed)[0].tolist()
    description = f" in {failed.sum()} of {failed.size} entries, first at index {index}"
    return tuple(index), description if failed.size > 1 else ""


def _validate_shape(name: str, argument: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Convert ``argument`` to a scalar or an array of ``shape``. Broadcasting could hide a mistake."""
    array = to_float_array(name, argument)
    if array.size != 1 and array.shape != shape:
        raise ValueError(f"{name} must be a scalar or have the shape of value, {shape}; got {array.shape}.")
    return array.reshape(()) if array.size == 1 else array


def _validate_mapping(
    name: str, mapping: Mapping[str, ArrayLike] | None, shape: tuple[int, ...]
) -> dict[str, Array]:
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping) or not mapping:
        raise TypeError(f"{name} must be a non-empty dict {{name: value}}; got {mapping!r:.80}.")
    arrays = {key: _validate_shape(f"{name}[{key!r}]", entry, shape) for key, entry in mapping.items()}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError(f"{name} must be finite; got {mapping!r:.80}.")
    return arrays


def _format_values(values: Array) -> str:
    """Round to four significant digits. Rounding to seven first makes ties such as 0.53125 reproducible."""
    if values.size > 8:
        return f"all {values.size} values"
    texts = [f"{float(f'{x:.7g}'):.4g}" if abs(x) > ABSOLUTE_TOLERANCE else "0" for x in values.ravel()]
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"
