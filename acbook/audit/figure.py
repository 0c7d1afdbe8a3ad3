"""The report's figure, which needs matplotlib."""

from base64 import b64encode
from io import BytesIO

from matplotlib.figure import Figure

from acbook._palette import COLOURS
from acbook.audit.probes import PROBES
from acbook.audit.result import ProbeResult


def build_figure(results: list[ProbeResult]) -> Figure:
    """Draw a panel for each result, in rows of up to three."""
    row_count, column_count = (len(results) + 2) // 3, min(len(results), 3)
    figure = Figure((3.4 * column_count, 2.8 * row_count), layout="constrained")
    for index, result in enumerate(results, 1):
        ax, probe = figure.add_subplot(row_count, column_count, index), PROBES[result.name]
        status = "failed" if result.codes else "passed" if result.is_complete else "inconclusive"
        colour = COLOURS[{"failed": "wrong", "passed": "sampled", "inconclusive": "neutral"}[status]]
        names = list(dict.fromkeys([*result.expected, *probe.quoted]))
        ax.plot([result.observed[name] for name in names], names, "o", color=colour, label="observed")
        expected = list(result.expected.values())
        ax.plot(expected, list(result.expected), "|", ms=14, color=COLOURS["exact"], label="expected")
        ax.set(title=f"{result.name}: {status}", xlabel="value")
        if probe.kind == "actor":
            ax.set(xlabel="probability of the better action", xlim=(-0.05, 1.05))
        ax.margins(0.1)
        ax.invert_yaxis()
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(fontsize=8)
    return figure


def render_html(result: ProbeResult) -> str:
    """Render one panel as an image of its own, so that the panels stack on a narrow screen."""
    build_figure([result]).savefig(buffer := BytesIO(), format="png", dpi=150)
    source = f"data:image/png;base64,{b64encode(buffer.getvalue()).decode()}"
    return f'<img src="{source}" alt="Probe {result.name}" width="240" style="display: inline-block">'
