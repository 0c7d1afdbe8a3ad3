"""Remove the solutions from a chapter, for a course that assigns the exercises."""

import re

from nbformat import NotebookNode

DIRECTIVE = re.compile(r"(:{3,}|`{3,})\{solution(-start|-end)?\}")


def remove_solutions(notebook: NotebookNode) -> None:
    """Remove each ``solution`` directive, and each range from ``solution-start`` to ``solution-end``."""
    in_solution, cells = False, []
    for cell in notebook.cells:
        if cell.cell_type != "markdown":
            cells += [] if in_solution else [cell]
            continue
        fence, lines = "", []
        for line in cell.source.splitlines():
            if fence:
                fence = "" if line.strip() == fence else fence
            elif match := DIRECTIVE.match(line):
                fence, in_solution = match[1], match[2] == "-start"
            elif not in_solution:
                lines.append(line)
        cell.source = "\n".join(lines).strip()
        cells += [cell] if cell.source else []
    notebook.cells = cells
