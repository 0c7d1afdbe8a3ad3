"""The result of ``diagnose``, and its rendering as text and HTML."""

import re
import textwrap
from dataclasses import dataclass, field
from html import escape
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from acbook.diagnosis.reduced_ode import Destination
from acbook.models.validation import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from acbook.diagnosis.figure import Panels


class Line(NamedTuple):
    """The text of one analysis, and the number of the chapter that explains it."""

    title: str
    text: str
    chapter: int


@dataclass(repr=False, eq=False)
class Report:
    """The result of ``diagnose``. A field with no answer is ``None``, and ``reasons[name]`` says why."""

    heading: str
    #: Whether the objective is average reward. Then ``J`` is the gain, and values are differential.
    average: bool
    #: The objective at theta.
    J: float | None = None
    #: Its largest value over all policies.
    best_J: float | None = None
    #: The true update ``[K]``: the gradient of J over the effective horizon, or the gradient of the gain.
    true_direction: Array | None = None
    #: The expected update ``E[psi delta]`` at the TD fixed point, as ``[K]``.
    actor_direction: Array | None = None
    #: The cosine of the angle between ``actor_direction`` and ``true_direction``.
    cosine: float | None = None
    #: The relative error of the expected update on a single trajectory, with exact values.
    unbroken_error: float | None = None
    #: The cosine of the angle between that update and ``true_direction``.
    unbroken_cosine: float | None = None
    #: The root mean square value error of the TD fixed point, under ``state_law``.
    critic_error: float | None = None
    #: That error for the least-squares fit.
    best_fit_error: float | None = None
    #: The on-policy state distribution ``[S]``.
    state_law: Array | None = None
    #: The true values ``[S]``, meaningful where ``state_law`` is positive.
    values: Array | None = None
    #: The values ``[S]`` at the TD fixed point.
    critic_values: Array | None = None
    #: Whether the critic's ODE is stable.
    stable_on_policy: bool | None = None
    #: The same on the behaviour policy's data, with importance sampling.
    stable_off_policy: bool | None = None
    #: ``cosine`` on those data.
    off_policy_cosine: float | None = None
    #: The trace of the covariance of one sample of ``psi G``.
    monte_carlo_variance: float | None = None
    #: The same for ``psi delta``, at the TD fixed point.
    td_variance: float | None = None
    #: The mixing time in steps; ``inf`` if the chain is periodic.
    mixing_time: float | None = None
    #: The ``alpha / beta`` at which the equilibrium theta loses stability: ``inf`` if never, 0 if already.
    critical_ratio: float | None = None
    #: The trajectory of the reduced ODE from theta.
    destination: Destination | None = None
    #: The distribution mismatch coefficient ``max_s d*(s) / mu(s)``, which may be ``inf``.
    distribution_mismatch: float | None = None
    #: The gradient-domination constant ``C_mu``, the Euclidean norm of ``eta* / mu``, which may be ``inf``.
    mismatch: float | None = None
    #: The largest occupancy ratio ``eta*(s) / eta(s)`` of an optimal policy to this one.
    visit_mismatch: float | None = None
    #: The mean of ``A_pi - w . psi``, for the compatible critic, under an optimal policy's occupancy measure.
    transfer_error: float | None = None
    #: The text of the report, each entry a :class:`Line`.
    lines: list[Line] = field(default_factory=list)
    #: Why each field that is ``None`` has no answer, by its name.
    reasons: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        paragraphs = (
            textwrap.fill(f"{title:<23}{text} [Chapter\xa0{chapter}]", 96, subsequent_indent=" " * 23)
            for title, text, chapter in self.lines
        )
        return "\n".join([self.heading, "", *paragraphs]).replace("\xa0", " ")

    def _build_panels(self) -> "Panels":
        from acbook.diagnosis.figure import plot_angles, plot_objective, plot_values

        cosines = self.cosine, self.unbroken_cosine, self.off_policy_cosine
        return {
            "Angle to the gradient": lambda ax: plot_angles(ax, cosines),
            "Critic error": lambda ax: plot_values(ax, self.state_law, self.values, self.critic_values),
            "Reduced ODE": lambda ax: plot_objective(ax, self.destination, self.best_J, self.average),
        }

    def figure(self) -> "Figure":
        """A matplotlib figure of the expected updates, the critic's values and the reduced ODE."""
        from acbook.diagnosis.figure import build_figure

        return build_figure(self._build_panels())

    def _repr_html_(self) -> str:
        cell = "text-align: left; padding: 0 0.6em"  # on a narrow screen, a row wraps below its title
        rows = "".join(
            '<tr style="display: flex; flex-wrap: wrap; padding: 0.3em 0">'
            f'<th style="{cell}; flex: 0 0 14em">{title}</th><td style="{cell}; flex: 1 1 20em">'
            f"{_escape_text(text)} <small>[Chapter&nbsp;{chapter}]</small></td></tr>"
            for title, text, chapter in self.lines
        )
        images = "<p>Install matplotlib to see the figure.</p>"
        if find_spec("matplotlib"):
            from acbook.diagnosis.figure import render_html

            images = render_html(self._build_panels())
        return f"<div><p><b>{escape(self.heading)}</b></p><table>{rows}</table>{images}</div>"


def _escape_text(text: str) -> str:
    """Escape HTML, and wrap TeX delimiters in elements, across whose boundaries MathJax does not match."""
    return re.sub(r"[$\\]", r"<span>\g<0></span>", escape(text))
