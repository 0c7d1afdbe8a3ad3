"""The controls of an experiment. Each is a labelled, finite list of values."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from acbook.models.validation import to_finite_array

MIN_SLIDER_VALUE_COUNT = 9


class Control:
    """``values`` are passed to the figure function, ``texts`` are displayed, and ``default`` is an index."""

    label: str
    values: Sequence[object]
    texts: list[str]
    default: int


class Slider(Control):
    """A slider over listed numbers, such as ``np.linspace(0, 1, 11)`` or ``np.geomspace(1e-3, 1, 10)``.

    :param default: the slider starts at the value nearest to this number, or else at the first value.
    """

    def __init__(self, label: str, values: Iterable[float], default: float | None = None) -> None:
        values = list(values)
        numbers = to_finite_array("values", values, (None,))
        if len(values) < MIN_SLIDER_VALUE_COUNT or not (np.diff(numbers) > 0).all():
            raise ValueError(
                f"{label!r} needs {MIN_SLIDER_VALUE_COUNT} or more increasing values; got {numbers}."
            )
        numbers[abs(numbers) < 1e-9 * np.diff(numbers).min()] = 0  # linspace can miss zero by rounding
        is_integer = np.asarray(values).dtype.kind in "iu"
        self.label = label
        self.values = [int(x) if is_integer else float(f"{x:.12g}") for x in numbers]
        for digit_count in range(3, 13):
            texts = [f"{x if is_integer else float(f'{x:.{digit_count}g}'):,.12g}" for x in self.values]
            if len(set(texts)) == len(values):
                break
        self.texts = [text.replace("-", "−") for text in texts]
        initial_value = numbers[0] if default is None else to_finite_array("default", default, ())
        self.default = int(abs(numbers - initial_value).argmin())


class Choice(Control):
    """Radio buttons over a list of names, or over ``{name: value}``.

    :param default: the name that is selected initially, or else the first name.
    """

    def __init__(self, label: str, options: Iterable[object], default: object = None) -> None:
        names = list(options)
        self.label, self.texts = label, [str(name) for name in names]
        if isinstance(options, str) or not 2 <= len(names) == len(set(self.texts)):
            raise ValueError(f"{label!r} needs two or more distinct options; got {options!r:.80}.")
        if default is not None and default not in names:
            raise ValueError(f"default must be one of {names}; got {default!r}.")
        self.values = list(options.values()) if isinstance(options, Mapping) else names
        self.default = 0 if default is None else names.index(default)
