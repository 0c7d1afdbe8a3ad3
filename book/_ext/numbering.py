"""Number chapters, problems and nested lists. A chapter's number comes from its filename."""

import re
from pathlib import PurePosixPath

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.environment.collectors.toctree import TocTreeCollector
from sphinx_exercise.nodes import exercise_enumerable_node, exercise_node


def get_chapter_number(docname: str) -> int | str | None:
    """Return the prefix of the numbers of a page's results, equations and exercises."""
    stem = PurePosixPath(docname).name
    if match := re.match(r"(\d+)-", stem):
        return int(match[1])
    return "P" if stem == "primer" else None


def get_exercise_kind(label: str) -> str:
    """A problem is an exercise without a solution. The two share a counter."""
    return "Problem" if label.startswith("problem-") else "Exercise"


def assign_numbers(_app: Sphinx, env: BuildEnvironment) -> list[str]:
    section_numbers: dict[str, dict] = {}
    for docname, toc in env.tocs.items():
        if (number := get_chapter_number(docname)) is not None:
            links = list(toc.findall(nodes.reference))
            section_numbers[docname] = dict.fromkeys(link["anchorname"] for link in links) | {"": (number,)}
            links[0]["secnumber"] = env.titles[docname]["secnumber"] = [number]
    env.toc_secnumbers = section_numbers
    TocTreeCollector().assign_figure_numbers(env)
    return []


def letter_nested_lists(_app: Sphinx, doctree: nodes.document) -> None:
    """Label the inner steps of an algorithm a, b, c. Markdown has only numbered lists."""
    for steps in doctree.findall(nodes.enumerated_list):
        if isinstance(steps.parent.parent, nodes.enumerated_list):
            steps["enumtype"] = "loweralpha" if steps.parent.parent["enumtype"] == "arabic" else "lowerroman"


def relabel_problems(app: Sphinx, doctree: nodes.document, _docname: str) -> None:
    """Title a problem "Problem 4.5: Title (easy)", and use "Problem" in references to it."""
    for box in list(doctree.findall(exercise_enumerable_node)):
        if get_exercise_kind(box["label"]) == "Problem":
            number = app.env.toc_fignumbers[box["docname"]]["exercise"][box["label"]]
            children = box[0].children  # sphinx-exercise has put the name in parentheses
            name = children[children.index(" (") + 1 : -1] if " (" in children else []
            title = nodes.title("", f"Problem {'.'.join(map(str, number))}{': ' if name else ''}", *name)
            box.replace_self(exercise_node("", title, *box[1:], **box.attributes))
    for link in doctree.findall(nodes.reference):
        label = link.get("refid") or link.get("refuri", "").partition("#")[2]
        if get_exercise_kind(label) == "Problem":
            for text in list(link.findall(nodes.Text)):
                text.parent.replace(text, nodes.Text(text.replace("Exercise", "Problem")))
