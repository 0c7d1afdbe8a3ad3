"""Display the source code of the functions that a chapter runs."""

import ast
import inspect
from collections.abc import Callable
from textwrap import dedent

from IPython.display import display

from acbook._jupyter import is_live_kernel
from acbook.notebook.figures import get_build_mode


def listing(*functions: Callable[..., object]) -> None:
    """Show the source of functions, such as ``acbook.rules.td``, as highlighted code.

    Decorators and type annotations in the signature are omitted.
    """
    if not functions or not all(inspect.isfunction(inspect.unwrap(function)) for function in functions):
        raise TypeError(f"listing takes one or more functions written in Python; got {functions}.")
    source = "\n\n\n".join(map(_get_plain_source, functions))
    bundle = {"text/plain": source}
    if get_build_mode() or is_live_kernel():  # under nbval, stored outputs have only text/plain
        bundle["text/markdown"] = f"````python\n{source}\n````"
    display(bundle, raw=True)


def _get_plain_source(function: Callable[..., object]) -> str:
    source = dedent(inspect.getsource(function)).strip()
    definition = ast.parse(source).body[0]
    if not isinstance(definition, ast.FunctionDef):  # a lambda
        return source
    lines, first_statement = source.splitlines(), definition.body[0]
    body_start = first_statement.lineno - 1
    if lines[body_start][: first_statement.col_offset].strip():  # the body is on the signature's line
        return source
    while lines[body_start - 1].lstrip().startswith("#"):
        body_start -= 1
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return "\n".join([f"def {definition.name}({ast.unparse(definition.args)}):", *lines[body_start:]])
