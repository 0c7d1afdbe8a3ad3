"""The book's plot style, and figures whose panels are laid out in a row, or in a column on a phone."""

import os
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from typing import Any, cast

import matplotlib as mpl
import numpy as np
from IPython.display import display
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from acbook._palette import COLOURS

Pixels = NDArray[np.uint8]

PAGE_MIME = "application/vnd.acbook.figure+json"
DPI = 180
STYLE: dict[Any, object] = {
    "axes.prop_cycle": cycler(color=list(COLOURS.values())),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "font.size": 10.5,
    "image.cmap": "cividis",
    "legend.columnspacing": 1.2,
    "legend.fontsize": 9.5,
    "legend.frameon": False,
    "legend.handlelength": 1.6,
    "lines.linewidth": 2,
    "xtick.labelsize": 9.5,
    "ytick.labelsize": 9.5,
}


def panels(count: int = 1, *, size: tuple[float, float] | None = None) -> Any:
    """Apply the book's Matplotlib style, and return one ``Axes`` or a list of up to four.

    :param size: each panel's width and height in inches.
    """
    if count not in range(1, 5):
        raise ValueError(f"count must be 1, 2, 3 or 4; got {count!r}.")
    mpl.rcParams.update(STYLE)
    size = size or ((5.2, 3.6) if count == 1 else (3.8, 3.6))
    figures = [FigureCanvasAgg(Figure(size, DPI, layout="constrained")).figure for _ in range(count)]
    axes = [figure.add_subplot() for figure in figures]
    return axes[0] if count == 1 else axes


def show(axes: Axes | Sequence[Axes], *, alt: str) -> None:
    """Display panels as a static figure. Labelled curves get a legend below their panel.

    :param alt: what the figure shows, for a reader who cannot see it.
    """
    axes = validate_figure(axes, alt)
    freeze_layout(axes)
    images = [render_panel(ax) for ax in axes]
    tiled_image = tile_panels(images)
    bundle: dict[str, object] = {"text/plain": f"Figure: {alt}", "image/png": encode_base64(tiled_image)}
    if get_build_mode():
        bundle[PAGE_MIME] = build_page_data(images, alt)
    display(bundle, raw=True, metadata={"image/png": {"width": get_css_width(tiled_image), "alt": alt}})


def limits(*arrays: ArrayLike, log: bool = False) -> tuple[float, float]:
    """Return axis limits that contain all the finite values, with a margin.

    :param log: for a logarithmic axis, which contains only the positive values.
    """
    values = np.concatenate([np.empty(0), *(np.asarray(array, float).ravel() for array in arrays)])
    values = values[np.isfinite(values)]
    if log:
        values = np.log10(values[values > 0])
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    magnitude = max(abs(low), abs(high))
    if high - low > 1e-9 * magnitude:
        margin = 0.05 * high - 0.05 * low
    else:  # all values are equal up to rounding
        margin = 0.5 if log or magnitude == 0 else 0.1 * magnitude
    low, high = float(low - margin), float(high + margin)
    return (10 ** max(low, -307), 10 ** min(high, 308)) if log else (low, high)


def get_build_mode() -> str | None:
    """Return "full" in the book's build, "draft" if it needs only a few frames, and otherwise ``None``."""
    return os.environ.get("ACBOOK_BUILD")


def validate_figure(axes: Axes | Sequence[Axes], alt: str) -> list[Axes]:
    axes = [axes] if isinstance(axes, Axes) else list(axes)
    if not all(isinstance(ax, Axes) for ax in axes) or not 0 < len({ax.figure for ax in axes}) == len(axes):
        raise TypeError(f"axes must be one or more distinct Axes from panels(); got {axes!r:.80}.")
    if not isinstance(alt, str) or not alt.strip():
        raise ValueError(f"alt must be a description of the figure; got {alt!r}.")
    return axes


def get_canvas(artist: Artist) -> FigureCanvasAgg:
    return cast(FigureCanvasAgg, cast(Figure, artist.figure).canvas)


def get_legend_entries(ax: Axes) -> dict[str, Artist]:
    """Return ``{label: handle}`` for a panel and its twin axes."""
    entry_lists = (zip(*twin.get_legend_handles_labels(), strict=True) for twin in ax.figure.axes)
    return {label: handle for entries in entry_lists for handle, label in entries}


def freeze_layout(axes: list[Axes]) -> None:
    """Add the legends, align the top and bottom of all panels, and disable the layout engine."""
    for ax in axes:
        figure, entries = get_canvas(ax).figure, get_legend_entries(ax)
        if entries and ax.get_legend() is None and not figure.legends:
            for ncols in (3, 2, 1) if len(entries) != 4 else (2, 1):
                legend = figure.legend(entries.values(), entries, loc="outside lower center", ncols=ncols)
                if ncols == 1 or legend.get_window_extent().width < 0.98 * figure.bbox.width:
                    break
                legend.remove()
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
    boxes = [ax.get_position(original=True) for ax in axes]
    bottom, top = max(box.y0 for box in boxes), min(box.y1 for box in boxes)
    for twin in (twin for ax in axes for twin in ax.figure.axes):
        box = twin.get_position(original=True)
        twin.set_position((box.x0, bottom, box.width, top - bottom))


def render_panel(ax: Axes) -> Pixels:
    get_canvas(ax).draw()
    return np.array(get_canvas(ax).buffer_rgba())


def tile_panels(images: list[Pixels]) -> Pixels:
    """Join the images into one, two per row."""
    if len(images) == 3:
        images = [*images, np.full_like(images[0], 255)]
    return np.vstack([np.hstack(images[k : k + 2]) for k in range(0, len(images), 2)])


def get_css_width(image: Pixels) -> int:
    return round(image.shape[1] * 96 / DPI)


def encode_png(pixels: Pixels, compress_level: int = 6) -> bytes:
    """Encode with a 256-colour palette, which takes a third of the bytes of full colour."""
    image = Image.fromarray(pixels).quantize(256, Image.Quantize.FASTOCTREE)
    palette = np.array(image.getpalette("RGBA"), np.uint8)
    palette[palette > 252] = 255  # quantisation leaves white and opaque slightly below 255
    image.putpalette(palette.tobytes(), "RGBA")
    image.save(buffer := BytesIO(), "png", compress_level=compress_level)
    return buffer.getvalue()


def encode_base64(image: Pixels) -> str:
    return b64encode(encode_png(image)).decode()


def build_page_data(images: list[Pixels], alt: str) -> dict[str, object]:
    """Return the ``PAGE_MIME`` payload, from which the Sphinx extension writes the figure's HTML."""
    size = {"width": get_css_width(images[0]), "ratio": images[0].shape[1] / images[0].shape[0]}
    return {"alt": alt, "panels": [encode_base64(image) for image in images], **size}
