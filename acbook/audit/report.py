"""The result of ``audit_agent``, and its rendering as text and HTML."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from acbook.audit.explanations import ADVICE_AFTER_FAULT, ADVICE_WITHOUT_FAULT, EXPLANATIONS
from acbook.audit.probes import PROBES
from acbook.audit.result import ProbeResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class AuditReport:
    """The result of ``audit_agent``. It is true only if the agent passed, so a test can ``assert`` it."""

    #: The :class:`~acbook.audit.ProbeResult` of each probe that ran, by name.
    results: dict[str, ProbeResult]

    def _select_results(self, *kinds: str) -> list[ProbeResult]:
        return [result for name, result in self.results.items() if PROBES[name].kind in kinds]

    @property
    def faults(self) -> list[str]:
        """The code of each cause, once."""
        results = self._select_results("actor", "critic")
        return list(dict.fromkeys(code for result in results for code in result.codes))

    @property
    def choices(self) -> list[str]:
        """The common design choices that were detected. They do not affect the verdict."""
        return [code for result in self._select_results("choice") for code in result.codes]

    @property
    def inconclusive(self) -> list[str]:
        """The probes that neither found a fault nor ruled out all of theirs."""
        results = self._select_results("actor", "critic")
        return [result.name for result in results if not (result.is_complete or result.codes)]

    @property
    def verdict(self) -> Literal["passed", "failed", "inconclusive"]:
        """``"failed"`` if there is a fault, otherwise ``"inconclusive"`` if any probe is, or ``"passed"``."""
        return "failed" if self.faults else "inconclusive" if self.inconclusive else "passed"

    def __bool__(self) -> bool:
        return self.verdict == "passed"

    def _iterate_rows(self) -> Iterator[tuple[str, str]]:
        for code in self.faults:
            result = next(result for result in self.results.values() if code in result.codes)
            text, chapter = EXPLANATIONS[code]
            measurement = f"On the probe {result.name}, {result.format_comparison()}. {result.evidence}"
            yield f"Fault: {code}", f"{text} {measurement} [Chapter {chapter}]"
        for name in self.inconclusive:
            yield f"Inconclusive: {name}", self.results[name].evidence
        if self.inconclusive:
            yield "Next step", ADVICE_AFTER_FAULT if self.faults else ADVICE_WITHOUT_FAULT
        results = self._select_results("actor", "critic")
        if passed := [result.name for result in results if result.is_complete and not result.codes]:
            yield "Passed", ", ".join(passed)
        for result in self._select_results("choice"):
            (code,) = PROBES[result.name].codes
            text, chapter = EXPLANATIONS[code]
            negative = "Not detected." if result.is_complete else f"Undetermined. {result.evidence}"
            yield f"Choice: {code}", f"{text} [Chapter {chapter}]" if result.codes else negative

    def __repr__(self) -> str:
        rows = (
            f"{title}\n{textwrap.indent(textwrap.fill(text, 92), '    ')}"
            for title, text in self._iterate_rows()
        )
        return "\n".join([f"Audit {self.verdict}", "", *rows])

    def figure(self) -> Figure:
        """A matplotlib figure of the expected and the observed numbers, with a panel for each probe."""
        from acbook.audit.figure import build_figure

        return build_figure(self._select_results("actor", "critic"))

    def _repr_html_(self) -> str:
        rows = "".join(f"<p><b>{title}</b><br>{escape(text)}</p>" for title, text in self._iterate_rows())
        images = "<p>Install matplotlib to see the figure.</p>"
        if find_spec("matplotlib"):
            from acbook.audit.figure import render_html

            images = "".join(map(render_html, self._select_results("actor", "critic")))
        return f"<div><p><b>Audit {self.verdict}</b></p>{rows}{images}</div>"
