"""Step-size schedules, and the conditions that the convergence theorems put on them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from acbook.models.validation import Array, Mask, make_read_only, raise_on_invalid_entry, to_float_array


@dataclass(frozen=True)
class Schedule:
    """The step sizes ``scale * (t + offset) ** -exponent`` for t = 0, 1, 2, ...

    ``Schedule(0.1)`` is constant, and ``2 * schedule`` doubles every step size. Arrays for the parameters
    broadcast to a grid of schedules, whose axes come first in every result.
    """

    scale: float | Array
    exponent: float | Array = 0.0
    offset: float | Array = 1.0

    __array_ufunc__ = None  # so that array * schedule is a grid too

    def __post_init__(self) -> None:
        for name in ("scale", "exponent", "offset"):
            given = getattr(self, name)
            try:
                value = to_float_array(name, given)
            except TypeError:
                value = np.array(np.nan)
            if not ((value >= 0) & (value < np.inf)).all():
                raise ValueError(
                    f"A schedule's {name} must be a finite number, at least 0; got {given!r:.80}."
                )
            object.__setattr__(self, name, make_read_only(value) if value.ndim else float(value))
        if not np.all(self.offset):
            raise ValueError("A schedule's offset must be positive, since steps are counted from t = 0.")
        self.shape  # noqa: B018  (refuses arrays that do not broadcast)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid; ``()`` for one schedule."""
        return np.broadcast(self.scale, self.exponent, self.offset).shape

    def __call__(self, t: ArrayLike) -> Array:
        t = np.asarray(t, dtype=float)
        numbers = (self.scale, self.exponent, self.offset)
        scale, exponent, offset = (np.asarray(x)[(..., *[None] * t.ndim)] for x in numbers)
        if not exponent.any():
            return np.full(self.shape + t.shape, scale)
        return scale * (t + offset) ** -exponent

    def __mul__(self, factor: ArrayLike) -> Schedule:
        return replace(self, scale=np.multiply(self.scale, factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Schedule:
        return replace(self, scale=np.divide(self.scale, divisor))

    def elapsed(self, t: ArrayLike) -> Array:
        """The ODE time at step ``t``: the sum of the first ``t`` step sizes."""
        if self.shape:
            grid = np.broadcast(self.scale, self.exponent, self.offset)
            return np.reshape([Schedule(*numbers).elapsed(t) for numbers in grid], self.shape + np.shape(t))
        t = np.asarray(t, dtype=np.int64)
        raise_on_invalid_entry("t", t, t < 0, "steps are counted from 0")
        # Sum the first terms exactly, and the rest by the midpoint rule, to within 1e-11 * scale.
        exact_count = np.minimum(t, 100_000)
        sums = np.concatenate([[0.0], np.cumsum(self(np.arange(exact_count.max(initial=0))))])
        lower_limit, power = exact_count + self.offset - 0.5, 1 - self.exponent
        log_ratio = np.log1p((t - exact_count) / np.maximum(lower_limit, 1))
        tail = (
            np.maximum(lower_limit, 1) ** power * np.expm1(power * log_ratio) / power if power else log_ratio
        )
        return sums[exact_count] + self.scale * tail

    @property
    def robbins_monro(self) -> bool | Mask:
        """Whether the step sizes sum to infinity and their squares do not."""
        return (self.scale > 0) & (self.exponent > 0.5) & (self.exponent <= 1)


def validate_schedule(name: str, step: ArrayLike | Schedule) -> Schedule:
    """Read the argument ``name`` as a schedule; a number is a constant one."""
    try:
        return step if isinstance(step, Schedule) else Schedule(step)  # type: ignore[arg-type]
    except ValueError:
        raise ValueError(
            f"{name} must be a finite number, at least 0, an array of them, or a Schedule; got {step!r:.80}."
        ) from None


def two_time_scale(alpha: float | Schedule, beta: float | Schedule) -> bool | Mask:
    """Whether both schedules meet the Robbins-Monro conditions and ``alpha / beta`` tends to 0."""
    actor, critic = validate_schedule("alpha", alpha), validate_schedule("beta", beta)
    return actor.robbins_monro & critic.robbins_monro & (actor.exponent > critic.exponent)
