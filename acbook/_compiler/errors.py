"""``RuleError``, and its attribution to a line of the user's rule."""

import functools
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import NoReturn

import numpy as np
import scipy

_PACKAGE_DIRECTORIES = [str(Path(file).parent) for file in (__file__, np.__file__, scipy.__file__)]
_LIBRARY_PATHS = *_PACKAGE_DIRECTORIES, functools.__file__


class RuleError(ValueError, TypeError):
    """An update rule cannot be compiled to a program that has its NumPy semantics."""

    def _render_traceback_(self) -> list[str]:
        """The lines that IPython shows in place of the stack. The message locates the fault."""
        return [f"RuleError: {self}"]


_RAISED_ERRORS: ContextVar[list[RuleError]] = ContextVar("raised_errors")


def raise_rule_error(message: str) -> NoReturn:
    """Raise ``message``, with the innermost source line outside the compiler, NumPy and SciPy."""
    frame = next(f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(_LIBRARY_PATHS))
    source = f": {frame.line}" if frame.line else ""
    error = RuleError(f"{message}\n  In {frame.name}, line {frame.lineno} of {frame.filename}{source}")
    _RAISED_ERRORS.get([]).append(error)
    raise error


def propagate_rule_errors(function: Callable[[], None]) -> None:
    """Call ``function``, and raise its first ``RuleError``, even if NumPy or the rule caught it."""
    errors: list[RuleError] = []
    token = _RAISED_ERRORS.set(errors)
    try:
        function()
    except Exception:
        if not errors:
            raise
    finally:
        _RAISED_ERRORS.reset(token)
    if errors:
        raise errors[0].with_traceback(None)  # its message locates the fault
