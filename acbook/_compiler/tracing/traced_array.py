"""``TracedArray``: what a rule holds in place of a NumPy scalar or vector. It follows NumPy, or raises."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from acbook._compiler.errors import RuleError, raise_rule_error
from acbook._compiler.ir.builder import ACTIVE_BUILDER
from acbook._compiler.tracing.elementwise import Operand, apply_elementwise
from acbook._compiler.tracing.functions import FUNCTIONS, validate_expanded_length
from acbook._compiler.tracing.loops import ArrayRef, Index, select_entry
from acbook._compiler.tracing.scalar import Scalar, to_scalar
from acbook._compiler.tracing.vector import SegmentUpdate, Value, Vector

_METHOD_NAMES = {function.__name__ for function in FUNCTIONS if hasattr(np.ndarray, function.__name__)}
_LOOKUP_HINT = "To look up a table, put it in memory: p.table[x.state]."
_FLAT_TABLE_HINT = (
    "Store a table flat: an entry is p.q[x.state * A + x.action], and a row p.q[x.state * A + np.arange(A)]."
)


def to_operand(x: object) -> Operand:
    """Return the current value of a traced array, a number or a concrete vector."""
    if isinstance(x, TracedArray):
        return x._value
    if isinstance(x, int | float):
        return x
    array = np.asarray(x)
    if array.dtype.kind not in "biuf" or array.ndim > 1 or not array.size:
        raise_rule_error(f"A rule takes real numbers and vectors; got {array.dtype} of shape {array.shape}.")
    if array.ndim == 0:
        return array.flat[0]
    table = ArrayRef(ACTIVE_BUILDER.get().add_constant_array(array))
    if array.dtype.kind == "f":
        return Vector(len(array), table.__getitem__)
    low, high = int(array.min()), int(array.max())
    integers = Vector(len(array), lambda k: table[k].assume_bounds(low, high))
    return integers.astype(bool) if array.dtype == bool else integers


def to_value(x: object) -> Value:
    operand = to_operand(x)
    return operand if isinstance(operand, Vector) else to_scalar(operand)


class TracedArray(NDArrayOperatorsMixin):
    """A mutable reference to a symbolic value.

    As in NumPy, a scalar is immutable unless it is a 0-d array, which ``is_array`` marks.
    """

    def __init__(self, value: Value, is_array: bool = False) -> None:
        self._value, self.shape = value, value.shape
        self._is_array = is_array or isinstance(value, Vector)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._value.dtype)

    def __getattr__(self, name: str) -> object:
        if name in _METHOD_NAMES:
            return partial(getattr(np, name), self)
        if name in ("size", "ndim"):
            return prod(self.shape) if name == "size" else len(self.shape)
        if name.startswith("_"):
            raise AttributeError(name)
        hint = _FLAT_TABLE_HINT if name == "reshape" else "Write it with NumPy's arithmetic."
        raise_rule_error(f"A rule's numbers and vectors have no .{name}. {hint}")

    def copy(self) -> TracedArray:
        return TracedArray(self._value, self._is_array)

    def __deepcopy__(self, memo: object) -> TracedArray:
        return self.copy()

    def astype(self, dtype: type | str) -> TracedArray:
        return TracedArray(self._value.astype(dtype), self._is_array)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> TracedArray:
        (out,) = options.pop("out", (None,))
        if method != "__call__" or options:
            raise_rule_error(f"In a rule, np.{ufunc.__name__} has no methods and takes no options.")
        if not isinstance(out, TracedArray | None):
            raise_rule_error(
                "An ordinary array cannot store traced values. Write a = a + b, or use np.zeros_like(p.w)."
            )
        function = FUNCTIONS[np.dot] if ufunc is np.matmul else partial(apply_elementwise, ufunc)
        result = function(*map(to_operand, inputs))
        return out._assign_in_place(result) if out is not None and out._is_array else TracedArray(result)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        options: dict[str, object],
    ) -> object:
        name = function.__name__
        if function is np.shape:
            return self.shape
        if function not in FUNCTIONS:
            names = ", ".join(sorted(known.__name__ for known in FUNCTIONS))
            raise_rule_error(f"np.{name} is not available in a rule. Write it with arithmetic or {names}.")
        operands = [x if x is None else to_operand(x) for x in args]
        options = {
            key: to_operand(x) if function is np.clip and x is not None else x for key, x in options.items()
        }
        try:
            result = FUNCTIONS[function](*operands, **options)
        except RuleError:
            raise
        except TypeError:
            raise_rule_error(f"In a rule, np.{name} takes no options such as axis, ord or out.")
        return TracedArray(result, function in (np.where, np.copy, np.zeros_like, np.ones_like))

    def _assign_in_place(self, value: Value) -> TracedArray:
        dtype = self._value.dtype
        if value.shape != self.shape or dtype not in (value.dtype, "float64"):
            raise_rule_error(f"Cannot update {self!r} in place with {value.dtype} of shape {value.shape}.")
        self._value = value.astype(dtype)
        return self

    def _get_vector(self) -> Vector:
        if not isinstance(self._value, Vector):
            raise_rule_error("This value is a scalar, so it cannot be indexed.")
        return self._value

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A traced scalar has no len().")
        return self.shape[0]

    def __iter__(self) -> Iterator[TracedArray]:
        return map(self.__getitem__, range(validate_expanded_length(len(self))))

    def __getitem__(self, index: object) -> TracedArray:
        vector = self._get_vector()
        entries = [vector.get_entry(k) for k in _validate_indices(index, vector.length)]
        return TracedArray(
            Vector(len(entries), partial(select_entry, entries)) if _is_index_array(index) else entries[0]
        )

    def __setitem__(self, index: object, item: object) -> None:
        vector, value = self._get_vector(), to_value(item)
        is_full_slice = index is ... or (isinstance(index, slice) and index == slice(None))
        indices = range(vector.length) if is_full_slice else _validate_indices(index, vector.length)
        if vector.dtype != "float64" or value.shape not in ((), (len(indices),)):
            raise_rule_error(f"Cannot assign shape {value.shape} to {len(indices)} {vector.dtype} entries.")
        floats = value.astype(float)
        entries = floats if isinstance(floats, Vector) else Vector(len(indices), lambda _: floats)
        updates = (SegmentUpdate.from_entry(k, entries.get_entry(b), True) for b, k in enumerate(indices))
        self._value = entries if is_full_slice else vector.append_updates(*updates)

    def __bool__(self) -> NoReturn:
        raise_rule_error(
            "A rule cannot use if, while, and, or, not, min or max on a value that is known only at run "
            "time. Write np.where(condition, a, b), &, |, ~, np.minimum or np.maximum."
        )

    def _reject_conversion(self, *_: object) -> NoReturn:
        raise_rule_error(
            "This requires an ordinary number, but the value is known only at run time. Use NumPy's "
            f"functions, not math's, int() or float(). {_LOOKUP_HINT}"
        )

    __float__ = __int__ = __index__ = __round__ = __hash__ = _reject_conversion

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise_rule_error(
            f"An ordinary array can neither store traced values nor take one as an index. {_LOOKUP_HINT} For "
            f"np.array(v) write v.copy(), and for np.max([a, b]) np.maximum(a, b). {_FLAT_TABLE_HINT}"
        )


def _is_index_array(index: object) -> bool:
    return bool(index) if isinstance(index, list) else bool(getattr(index, "shape", ()))


def _validate_indices(index: Any, length: int) -> list[Index]:
    """Return the entries of an index or index array, proved to be in bounds. Kernels do not check."""
    if not _is_index_array(index):
        return [_validate_index(index, length)]
    validate_expanded_length(len(index))
    return [_validate_index(k, length) for k in index]


def _validate_index(index: object, length: int) -> Index:
    if isinstance(index, int | np.integer) and not isinstance(index, bool):
        if not -length <= index < length:
            raise_rule_error(f"Index {index} is out of bounds for a vector of length {length}.")
        return int(index) % length
    value = index._value if isinstance(index, TracedArray) else None
    if not isinstance(value, Scalar) or value.dtype != "int64":
        raise_rule_error(
            "An index must be one integer or an array of integers. For a slice use np.arange, and for a mask "
            f"np.where. {_FLAT_TABLE_HINT} Memory holds floats, so to store a state, store x.phi."
        )
    low, high = value.node.bounds or (-np.inf, np.inf)
    if low < 0 or high >= length:
        raise_rule_error(
            f"This index ranges from {low} to {high}, and the vector has {length} entries. A table needs "
            "entries for all mdp.n_states states, including a terminal state that a loader appended."
        )
    return value
