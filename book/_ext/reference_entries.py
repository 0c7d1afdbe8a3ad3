"""Render the API reference and the bibliography as plain Markdown, for the reader's edition."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

from pybtex.database import parse_file
from pybtex.style.formatting.plain import Style
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.inspect import stringify_signature

DIRECTIVE = re.compile(r"\.\. (\S+):: ([\w.]+)(\(\))?((?:\n+ +.*)*)")


def render_bibliography(path: Path) -> Iterator[tuple[str, str]]:
    for entry in Style().format_bibliography(parse_file(path)):
        yield entry.key, " ".join(entry.text.render_as("html").split())


def render_api_entries(rst: str) -> Iterator[tuple[str, str]]:
    """Yield the qualified name and the Markdown of each object that a directive in ``rst`` documents."""
    for directive, name, empty_signature, body in DIRECTIVE.findall(rst):
        if directive.endswith("currentmodule"):
            continue
        if not directive.startswith("auto") or directive == "autodata":  # the page holds the description
            yield name, render_entry(name, inspect.cleandoc(body))
            continue
        target = resolve_name(name)
        signature = "" if empty_signature or directive == "autoexception" else format_signature(target)
        yield name, render_entry(name, inspect.getdoc(target), signature)
        if ":members:" in body:
            excluded_names = re.findall(r"\w+", "".join(re.findall(":exclude-members:(.*)", body)))
            for member, docstring, signature in find_members(target):
                if docstring and not member.startswith("_") and member not in excluded_names:
                    yield f"{name}.{member}", render_entry(f"{name}.{member}", docstring, signature)


def find_members(owner: object) -> Iterator[tuple[str, str | None, str]]:
    """Yield the name, docstring and signature of each function, property and ``#:`` field of ``owner``."""
    namespaces = owner.__mro__[::-1] if inspect.isclass(owner) else [owner]
    members = {name: member for namespace in namespaces for name, member in vars(namespace).items()}
    for name, member in members.items():
        member = member.__func__ if isinstance(member, classmethod | staticmethod) else member
        is_imported = inspect.ismodule(owner) and inspect.getmodule(member) is not owner
        if isinstance(member, property | cached_property) or (inspect.isfunction(member) and not is_imported):
            yield name, member.__doc__ and inspect.getdoc(member), format_signature(member)
    if inspect.isclass(owner):
        for (class_name, name), lines in ModuleAnalyzer.for_module(owner.__module__).find_attr_docs().items():
            if class_name == owner.__name__:
                yield name, "\n".join(lines), ""


def format_signature(target: object) -> str:
    if not callable(target):
        return ""
    signature = stringify_signature(inspect.signature(target), show_annotation=False)
    return "`" + re.sub(r"^\((self|cls)\b(, )?", "(", signature) + "`"


def render_entry(name: str, docstring: str | None, signature: str = "") -> str:
    """Return an entry in Markdown, converting the subset of reStructuredText that the docstrings use."""
    text = re.sub(r":math:`([^`]+)`", r"$\1$", docstring or "")
    text = re.sub(r"(?m)^:(module|no-[\w-]+):.*", "", text.replace(":ref:`", "{ref}`"))
    text = re.sub(r"(?::\w+)+:`(?:~[\w.]*\.)?([^`]+)`", r"`\1`", text)
    text = re.sub(r"(?m)^:(?:param|ivar) ([^:]+):", r"- `\1`:", text)
    text = re.sub(r"(?m)^:(returns?|raises[^:]*):", r"- *\1*:", text)
    text = re.sub(r"(?m)::$", ":", text)
    return f"**`{name}`**{signature}\n\n{text}"
