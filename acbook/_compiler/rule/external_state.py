"""Detect state outside ``p``, even where it would change a rule's result only late or rarely."""

import dis
import functools
import inspect
import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType

import numpy as np

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "scipy", "pandas", "acbook"}
_NONDETERMINISTIC_BUILTINS = {os.urandom: "an unseeded random generator"} | dict.fromkeys(
    (time.time, time.monotonic, time.perf_counter), "the clock"
)


def snapshot_external_state(rule: object) -> dict[str, bytes]:
    """Serialise, by name, the variables and generators that ``rule`` and its helpers can reach."""
    snapshot = {"NumPy's global generator": pickle.dumps(np.random.get_state())}  # noqa: NPY002
    snapshot["the random module"] = pickle.dumps(random.getstate())
    for index, (name, value) in enumerate(_find_variables("rule", rule, {})):
        try:
            state = pickle.dumps(value)
        except Exception:  # the repr of a list of traced values, for instance, still shows its length
            state = repr(value).encode()
        snapshot[name if name not in snapshot else f"{name} ({index})"] = state
    return snapshot


def find_opaque_state(rule: object, execute: Callable[[], object]) -> str | None:
    """Call ``execute``, and name a source that it read and that no snapshot shows, such as an iterator."""
    called: list[object] = []
    previous_profiler = sys.getprofile()
    sys.setprofile(lambda frame, event, function: called.append(function) if event == "c_call" else None)
    try:
        execute()
    finally:
        sys.setprofile(previous_profiler)
    sources = [source for builtin, source in _NONDETERMINISTIC_BUILTINS.items() if builtin in called]
    if next in called:
        variables = _find_variables("rule", rule, {})
        sources += [f"the iterator {name}" for name, value in variables if isinstance(value, Iterator)]
    return next(iter(sources), None)


def _find_variables(name: str, value: object, visited: dict[int, object]) -> Iterator[tuple[str, object]]:
    """Yield ``value`` if it is data, and the data reachable from it through user-defined code."""
    if id(value) in visited or inspect.ismodule(value):
        return
    visited[id(value)] = value  # the reference keeps its id from being reused
    children: dict[str, object] = {}
    if isinstance(value, functools.partial):
        children = {
            "func": value.func,
            **{f"args[{k}]": x for k, x in enumerate(value.args)},
            **value.keywords,
        }
    elif inspect.isroutine(value) and hasattr(value, "__self__"):
        children = {"method": getattr(value, "__func__", None), "self": value.__self__}
    elif inspect.isfunction(value):
        children = _get_references(value) if _is_user_module(value.__module__) else {}
    elif inspect.isclass(value):
        keys = dir(value) if _is_user_module(value.__module__) else []
        children = {key: getattr(value, key, None) for key in keys if key[:2] != "__" or key == "__call__"}
    else:
        yield name, value
        if _is_user_module(type(value).__module__) or callable(value):
            children = {"class": type(value), **getattr(value, "__dict__", {})}
    for key, child in children.items():
        yield from _find_variables(key, child, visited)


def _get_references(function: FunctionType) -> dict[str, object]:
    """Return a function's defaults, attributes, globals and closure, and module attributes it names."""
    names = _find_names(function.__code__)
    references = {key: x.default for key, x in inspect.signature(function).parameters.items()} | vars(
        function
    )
    references |= {name: function.__globals__.get(name) for kind, name in names if kind == "GLOBAL"}
    references |= inspect.getclosurevars(function).nonlocals
    for module in (*references.values(), *(sys.modules.get(name) for kind, name in names if kind == "NAME")):
        if inspect.ismodule(module) and _is_user_module(module.__name__):
            references |= {f"{module.__name__}.{name}": vars(module).get(name) for _, name in names}
    return references


@functools.lru_cache(256)
def _find_names(code: CodeType) -> list[tuple[str, str]]:
    """List the names in ``code`` and its nested functions, each with its opcode's suffix, such as GLOBAL."""
    names = [
        (x.opname.split("_")[-1], x.argval) for x in dis.get_instructions(code) if x.opcode in dis.hasname
    ]
    return names + [
        name for nested in code.co_consts if inspect.iscode(nested) for name in _find_names(nested)
    ]


def _is_user_module(name: str | None) -> bool:
    return (name or "").partition(".")[0] not in _LIBRARIES
