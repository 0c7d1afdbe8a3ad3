"""Draw a small MDP as a graph. Lengths are in inches, and points of the plane are complex numbers."""

from collections import Counter, defaultdict
from fractions import Fraction
from textwrap import fill
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle, Polygon
from numpy.typing import ArrayLike, NDArray

from acbook._palette import COLOURS
from acbook.models import MDP
from acbook.models.validation import to_finite_array
from acbook.notebook.figures import get_canvas, panels, show

MAX_STATE_COUNT, MAX_EDGE_COUNT, MAX_LABEL_COUNT = 12, 120, 24
RADIUS = 0.3
ACTION_COLOURS = [COLOURS[name] for name in ("actor", "wrong", "sampled", "other")]
CURVE_GRID = np.linspace(0, 1, 201)
Points = NDArray[np.complex128]


class Edge(NamedTuple):
    source: int
    target: int
    label: str
    colour: str


def draw(mdp: MDP, positions: ArrayLike | None = None, *, alt: str | None = None) -> None:
    """Draw an MDP of up to 12 states.

    An arrow gives its action, its reward r (or the mean, if it is random) and, unless that is 1, its
    probability P. Terminal states have a double ring. With more than 24 arrows, a legend of the actions'
    colours replaces the labels, and stochastic transitions are translucent.

    :param positions: ``[S, 2]``, on any scale. By default: a row, layers from left to right, or a ring.
    :param alt: the text alternative; by default a list of the transitions.
    """
    if mdp.n_states > MAX_STATE_COUNT or mdp.transitions.nnz > MAX_EDGE_COUNT:
        raise ValueError(
            f"draw takes up to {MAX_STATE_COUNT} states and {MAX_EDGE_COUNT} transitions; got {mdp}."
        )
    edges, names = _build_edges(mdp), mdp.state_names
    centres = _compute_layout(mdp.n_states, edges, positions)
    ax = panels()
    has_labels = len(edges) <= MAX_LABEL_COUNT
    occupied = list(centres)  # the centres of the states and of the labels drawn so far
    used_directions: list[list[complex]] = [[] for _ in centres]
    drawn_counts: Counter[tuple[int, int]] = Counter()
    edge_counts = Counter(edge[:2] for edge in edges)
    for s, t, label, colour in (edge for edge in edges if edge.source != edge.target):
        offset = drawn_counts[s, t] + (edge_counts[t, s] - edge_counts[s, t] + 1) / 2
        curve = _compute_arc(centres, s, t, offset * (0.48 if has_labels else 0.14))
        drawn_counts[s, t] += 1
        used_directions[s].append(curve[0] - centres[s])
        used_directions[t].append(curve[-1] - centres[t])
        _draw_arrow(ax, curve, colour)
        if has_labels:
            candidates = [curve[int(k * len(curve))] for k in (0.5, 0.4, 0.6, 0.3, 0.7)]
            occupied.append(max(candidates, key=lambda point: min(0.4, *abs(np.array(occupied) - point))))
            angle = (np.angle(centres[t] - centres[s], deg=True) + 90) % 180 - 90
            _draw_label(ax, occupied[-1], label, colour, 0, angle)
    for s, _, label, colour in (edge for edge in edges if edge.source == edge.target):
        direction = _allocate_direction(used_directions[s], centres[s] - centres.mean())
        curve = centres[s] + direction * RADIUS * (1.5 + 0.68 * np.exp(1j * np.pi * (1 - 2 * CURVE_GRID)))
        _draw_arrow(ax, curve[abs(curve - centres[s]) > RADIUS], colour)
        if has_labels:
            _draw_label(ax, centres[s] + direction * 2.3 * RADIUS, label, colour, direction)
    for s, centre in enumerate(centres):
        face = "#e4e4e4" if mdp.is_terminal[s] else "#fdf3dc"
        for radius in (RADIUS, 0.86 * RADIUS)[: 1 + int(mdp.is_terminal[s])]:
            ax.add_patch(Circle((centre.real, centre.imag), radius, fc=face, ec=COLOURS["exact"], zorder=3))
        name = fill(names[s], 8, break_long_words=False)
        size = float(np.clip(56 / max(map(len, [*name.split("\n"), " "])), 6, 12))
        ax.text(centre.real, centre.imag, name, ha="center", va="center", size=size, parse_math=False)
        if mdp.start[s] > 0 and has_labels:
            direction = _allocate_direction(used_directions[s], -1 + 0.1j)
            _draw_arrow(ax, centre + direction * RADIUS * (2 - CURVE_GRID), COLOURS["neutral"])
            label = "start" if mdp.start[s] == 1 else f"start {_format_number(mdp.start[s])}"
            _draw_label(ax, centre + direction * 2.1 * RADIUS, label, "#595959", direction)
    for a, name in enumerate(() if has_labels else mdp.action_names):
        anchor = complex(centres.real.min(), centres.imag.min() - 0.7 - 0.2 * a)
        _draw_label(ax, anchor, f"→ {name}", _get_action_colour(a), 1)
    _crop_figure(ax)
    summary = "; ".join(f"{names[s]} to {names[t]} ({' '.join(label.split())})" for s, t, label, _ in edges)
    show(ax, alt=alt or f"An MDP with states {', '.join(names)}." + f" Moves: {summary}." * has_labels)


def _get_action_colour(action: int) -> str:
    return ACTION_COLOURS[action % len(ACTION_COLOURS)]


def _format_number(x: float) -> str:
    """Return a short decimal if that is exact, else a simple fraction, else three digits."""
    fraction = Fraction(x).limit_denominator(24)
    is_fraction = abs(fraction - x) < 1e-9 and abs(round(x, 2) - x) > 1e-9
    return (str(fraction) if is_fraction else f"{x + 0:.3g}").replace("-", "−")


def _build_edges(mdp: MDP) -> list[Edge]:
    """Return one edge per transition, merging the actions that have the same outcome."""
    actions_by_outcome = defaultdict(list)
    matrix = mdp.transitions.tocoo()
    reward_counts = Counter(zip(mdp.outcomes.pair, mdp.outcomes.next, strict=True))
    for row, t, p, r in zip(matrix.row, matrix.col, matrix.data, mdp.payoffs, strict=True):
        s, a = divmod(int(row), mdp.n_actions)
        reward = f"{'mean ' * (reward_counts[row, t] > 1)}r = {_format_number(r)}"
        actions_by_outcome[s, int(t), reward + f", P = {_format_number(p)}" * bool(p < 1)].append(a)
    edges = []
    for (s, t, outcome), actions in actions_by_outcome.items():
        name = ", ".join(mdp.action_names[a] for a in actions)
        if len(actions) == mdp.n_actions:
            name = "any action"
        elif name.lstrip("+-−").isdigit():
            name = f"action {name}"
        label = outcome.replace(", ", "\n") if mdp.n_actions == 1 else f"{name}\n{outcome}"
        colour = _get_action_colour(actions[0]) if len(actions) == 1 else COLOURS["exact"]
        is_translucent = len(actions_by_outcome) > MAX_LABEL_COUNT and "P =" in outcome
        edges.append(Edge(s, t, label, colour + "50" * is_translucent))
    return edges


def _compute_layout(state_count: int, edges: list[Edge], positions: ArrayLike | None) -> Points:
    depth = np.zeros(state_count)
    for s, t, _, _ in edges * state_count:  # the longest path to each state, if the graph is acyclic
        depth[t] = max(depth[t], depth[s] + (s != t))
    centres: ArrayLike
    if positions is not None:
        centres = to_finite_array("positions", positions, (state_count, 2)) @ [1, 1j]
    elif all(abs(edge.source - edge.target) <= 1 for edge in edges):
        centres = np.arange(state_count) + 0j
    elif depth.max() < state_count:
        same_layer = depth[:, None] == depth
        centres = depth + 0.6j * (np.triu(same_layer).sum(axis=1) - np.tril(same_layer).sum(axis=1))
    elif state_count == 3:
        centres = np.array([0, 0.5 + 0.8j, 1])
    else:
        centres = -np.exp(-2j * np.pi * np.arange(state_count) / state_count)
    centres = np.asarray(centres, np.complex128)
    distances = abs(centres[:, None] - centres)[np.triu_indices(state_count, 1)]
    if (distances == 0).any():
        raise ValueError(f"positions must be distinct; got {positions!r:.80}.")
    if len(edges) > MAX_LABEL_COUNT:
        spacing = 1.3
    elif any("P =" in edge.label for edge in edges):
        spacing = 2.6 if state_count == 3 and centres.imag.any() else 2.3  # labels overlap inside a triangle
    else:
        spacing = 1.5 if state_count > 3 and not centres.imag.any() else 1.9
    return centres * spacing / min(distances, default=1)


def _compute_arc(centres: Points, s: int, t: int, height: float) -> Points:
    """Return a parabola from state ``s`` to ``t``, bent left by ``height`` or more to avoid other states."""
    chord = centres[t] - centres[s]
    bend = 4j * CURVE_GRID * (1 - CURVE_GRID) / abs(chord)
    for extra_height in np.arange(0, 2, 0.25):
        curve = centres[s] + chord * (CURVE_GRID + (height + extra_height) * bend)
        if (abs(curve[:, None] - np.delete(centres, [s, t])) > 1.4 * RADIUS).all():
            break
    return curve[(abs(curve - centres[s]) > RADIUS) & (abs(curve - centres[t]) > RADIUS)]


def _allocate_direction(used: list[complex], preferred: complex) -> complex:
    """Append and return the direction furthest from ``used``, up to 75°. ``preferred`` breaks ties."""
    candidates = np.exp(2j * np.pi * np.arange(24) / 24)
    clearance = np.min([np.full(24, 1.3), *(abs(np.angle(candidates / other)) for other in used)], axis=0)
    preference = 0.05 * np.cos(np.angle(candidates) - np.angle(preferred or 1j)) + 0.06 * abs(candidates.imag)
    used.append(candidates[np.argmax((clearance + preference).round(6))])
    return used[-1]


def _draw_arrow(ax: Axes, curve: Points, colour: str) -> None:
    shaft = curve[: np.flatnonzero(abs(curve - curve[-1]) > 0.1)[-1] + 1]
    head = [curve[-1], *(shaft[-1] + (curve[-1] - shaft[-1]) * np.array([0.42j, -0.42j]))]
    ax.plot(shaft.real, shaft.imag, color=colour, lw=1.4)
    ax.add_patch(Polygon(np.c_[np.real(head), np.imag(head)], color=colour, lw=0.5))


def _draw_label(ax: Axes, anchor: complex, text: str, colour: str, side: complex, angle: float = 0) -> None:
    """Draw ``text`` beside ``anchor`` in the direction ``side``, or centred on it if ``side`` is 0."""
    ha = "left" if side.real > 0.2 else "right" if side.real < -0.2 else "center"
    va = "bottom" if side.imag > 0.35 else "top" if side.imag < -0.35 else "center"
    label = ax.text(
        anchor.real, anchor.imag, text, ha=ha, va=va, ma="center", rotation=angle, parse_math=False
    )
    label.set(color=colour, size=9.5, bbox={"fc": "white", "ec": "none", "pad": 1})


def _crop_figure(ax: Axes) -> None:
    """Make one data unit an inch, and resize the figure to the bounding box of its artists."""
    figure = get_canvas(ax).figure
    figure.set_layout_engine("none")
    ax.set_axis_off()
    ax.set(position=(0, 0, 1, 1), xlim=(0, figure.get_figwidth()), ylim=(0, figure.get_figheight()))
    boxes = [artist.get_window_extent() for artist in (*ax.lines, *ax.patches, *ax.texts)]
    box = boxes[0].union(boxes).transformed(ax.transData.inverted()).padded(0.1)
    figure.set_size_inches(box.width, box.height)
    ax.set(xlim=box.intervalx, ylim=box.intervaly)
