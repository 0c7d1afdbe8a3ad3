"""The report's figure, which needs matplotlib. Each ``plot_`` function returns whether it had any data."""

from base64 import b64encode
from collections.abc import Callable
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from acbook._palette import COLOURS
from acbook.diagnosis.reduced_ode import Destination
from acbook.models.validation import Array

type Panels = dict[str, Callable[[Axes], bool]]
MAX_PLOTTED_STATES = 2000


def plot_angles(ax: Axes, cosines: tuple[float | None, ...]) -> bool:
    """Plot the on-policy, single-trajectory and off-policy updates at their angles to the gradient."""
    labels = "gradient", "with this critic", "single trajectory", "off-policy"
    styles = zip(labels, ("exact", "actor", "wrong", "other"), ("o-", "o-", "o--", "o:"), strict=True)
    updates = [
        (cosine, *style) for cosine, style in zip((1, *cosines), styles, strict=True) if cosine is not None
    ]
    for index, (cosine, label, colour, line_format) in enumerate(updates):
        length = 1 - 0.12 * index  # distinct lengths keep parallel updates visible
        x, y = length * np.array([[0, cosine], [0, np.sqrt(1 - cosine**2)]])
        ax.plot(x, y, line_format, markevery=[1], lw=2, color=COLOURS[colour], label=label)
    ax.axvspan(-1.1, 0, color="0.93")
    ax.set_xticks([-0.55, 0.55], ["descent", "ascent"])
    ax.set(xlim=(-1.1, 1.1), ylim=(-0.1, 1.1), yticks=[], aspect="equal")
    return len(updates) > 1


def plot_values(ax: Axes, distribution: Array | None, v: Array | None, critic: Array | None) -> bool:
    """Plot the TD fixed point against the true values, for the most probable states."""
    if distribution is None or v is None or critic is None:
        return False
    states = np.argsort(-distribution)[: min(MAX_PLOTTED_STATES, np.count_nonzero(distribution))]
    diagonal, areas = [v[states].min(), v[states].max()], 8 + 120 * distribution[states] / distribution.max()
    ax.plot(diagonal, diagonal, "--", color=COLOURS["exact"], label="zero error")
    ax.scatter(v[states], critic[states], areas, COLOURS["critic"], label="states, by probability")
    ax.set(xlabel="true value", ylabel="value at the TD fixed point")
    ax.locator_params(nbins=4)
    return True


def plot_objective(ax: Axes, path: Destination | None, optimum: float | None, is_average: bool) -> bool:
    """Plot the objective along the reduced ODE."""
    if path is None:
        return False
    change = abs(path.J - path.J[0])
    first = max(np.argmax(change > change.max() / 1000) - 1, 1)  # skip the solver's tiny initial steps
    ax.semilogx(path.t[first:], path.J[first:], lw=2, color=COLOURS["actor"], label="this actor and critic")
    if optimum is not None:
        ax.axhline(optimum, ls="--", color=COLOURS["exact"], label="optimum")
    ax.set(xlabel="ODE time Σα", ylabel="gain" if is_average else "J")
    return True


def build_figure(panels: Panels) -> Figure:
    """Draw the panels side by side, each under its title."""
    figure = Figure((3.4 * len(panels), 3.3), layout="constrained")
    for title, subfigure in zip(panels, figure.subfigures(1, len(panels), squeeze=False)[0], strict=True):
        ax = subfigure.add_subplot()
        if panels[title](ax):
            subfigure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9, columnspacing=1)
        else:
            ax.clear()
            ax.text(0.5, 0.5, "No answer; the report says why.", ha="center")
            ax.set_axis_off()
        ax.set_title(title)
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def render_html(panels: Panels) -> str:
    """Render one image for each panel, so that the panels stack on a narrow screen."""
    images = ""
    for title, panel in panels.items():
        build_figure({title: panel}).savefig(buffer := BytesIO(), format="png", dpi=150)
        source = f"data:image/png;base64,{b64encode(buffer.getvalue()).decode()}"
        images += f'<img src="{source}" alt="{title}" width="240" style="display: inline-block">'
    return f'<div style="text-align: center">{images}</div>'
