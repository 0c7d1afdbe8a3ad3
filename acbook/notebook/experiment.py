"""An experiment: fixed axes, a function that draws on them, and controls."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from itertools import product
from math import prod

import ipywidgets
import numpy as np
from IPython.display import display
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from acbook._jupyter import get_running_cell, is_live_kernel
from acbook.notebook import figures
from acbook.notebook.controls import Control, Slider
from acbook.notebook.figures import Pixels, get_canvas

Setting = tuple[int, ...]  # the selected index of each control
FigureFunction = Callable[..., str | None]

MAX_SETTING_COUNT = 250
WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
MAX_WIDGET_HEIGHT = "max(30em, 100vh - 11em)"  # the window less JupyterLab's bars; the image shrinks to fit
RERUN_HINT = "<b>Choose Run All Cells from the Run menu</b> to restore this experiment: it needs a kernel."
#: The open experiments of this kernel, each with the ids of the cell and the execution that created it.
open_experiments: dict["Experiment", tuple[str, str | None]] = {}


def explore(
    figure_function: FigureFunction, axes: Axes | Sequence[Axes], /, *, alt: str, **controls: Control
) -> None:
    """Show a figure with controls: ipywidgets in a kernel, stored frames in the built book.

    :param figure_function: called as ``figure_function(*axes, **settings)``. It draws what changes, with
        ordinary Matplotlib calls, and may return a plain-text caption.
    :param axes: from :func:`panels`. Their limits, labels and existing artists are rendered once.
    :param alt: what the figure shows, for a reader who cannot see it.
    :param controls: a :class:`Slider` or :class:`Choice` for each setting.
    """
    experiment = Experiment(figure_function, figures.validate_figure(axes, alt), controls)
    _register_experiment(experiment, alt)
    bundle: dict[str, object] = {"text/plain": f"Experiment (Run All Cells gives it its controls): {alt}"}
    if figures.get_build_mode():
        images, _ = experiment.render_frame(experiment.default_setting)
        bundle["image/png"] = figures.encode_base64(figures.tile_panels(images))
        bundle[figures.PAGE_MIME] = experiment.build_page_data(alt)
    else:
        bundle[WIDGET_MIME] = experiment.widget._repr_mimebundle_()[WIDGET_MIME]
        if is_live_kernel():  # a saved notebook keeps the hint, but not the widget whose style hides it
            display({"text/html": f'<p class="{experiment.hint_class}">{RERUN_HINT}</p>'}, raw=True)
    display(bundle, raw=True, metadata={"image/png": {"width": int(experiment.image.width), "alt": alt}})


def _register_experiment(experiment: "Experiment", alt: str) -> None:
    """Close the experiments of earlier executions of this cell. ``alt`` replaces a missing cell id."""
    cell_id, execution_id = get_running_cell()
    for other, (other_cell_id, other_execution_id) in list(open_experiments.items()):
        if other_cell_id == (cell_id or alt) and (execution_id is None or other_execution_id != execution_id):
            other.close()
            del open_experiments[other]
    open_experiments[experiment] = cell_id or alt, execution_id


class Experiment:
    """Renders the background of each panel once. A frame is a copy of it with the function's artists."""

    def __init__(self, function: FigureFunction, axes: list[Axes], controls: dict[str, Control]) -> None:
        if not controls or not all(isinstance(control, Control) for control in controls.values()):
            raise TypeError(f"explore needs one or more controls, each a Slider or a Choice; got {controls}.")
        self.shape = [len(control.values) for control in controls.values()]
        if prod(self.shape) > MAX_SETTING_COUNT:
            raise ValueError(
                f"controls have {prod(self.shape):,} settings; the limit is {MAX_SETTING_COUNT}."
            )
        self.function, self.axes, self.controls = function, axes, controls
        self.all_axes = [twin for ax in axes for twin in ax.figure.axes]
        self.default_setting = tuple(control.default for control in controls.values())
        with self._add_artists(self.default_setting):
            figures.freeze_layout(axes)
            self.legend_labels = self._get_legend_labels()
            for ax in self.all_axes:
                ax.set_autoscale_on(False)
        self.backgrounds = [figures.render_panel(ax) for ax in axes]
        self.axes_state = self._get_axes_state()
        self.initial_view = self._render_view(self.default_setting)  # not in a callback, so errors propagate
        self.inputs = [_create_input(control) for control in controls.values()]
        self.image = ipywidgets.Image(
            layout={"max_width": "100%", "min_height": "0", "object_fit": "contain"}
        )
        self.image.width = figures.get_css_width(figures.tile_panels(self.backgrounds))
        self.caption = ipywidgets.HTML(layout={"flex": "none"})
        self.hint_class = f"ac-hint-{self.image.model_id}"
        style = ipywidgets.HTML(
            f"<style>.{self.hint_class} {{display: none}}</style>", layout={"height": "0"}
        )
        children = [*self.inputs, self.image, self.caption, style]
        self.widget = ipywidgets.VBox(children, layout={"max_height": MAX_WIDGET_HEIGHT})
        self.image.value, self.caption.value = self.initial_view
        for widget in self.inputs:
            widget.observe(self._update_view, "index")

    def _get_legend_labels(self) -> set[str]:
        return {label for ax in self.axes for label in figures.get_legend_entries(ax)}

    def _get_axes_state(self) -> list[object]:
        return [
            (ax.viewLim.bounds, ax.get_xscale(), ax.get_yscale(), ax.get_xlabel(), ax.get_ylabel())
            for ax in self.all_axes
        ]

    @contextmanager
    def _add_artists(self, setting: Setting) -> Iterator[tuple[list[Artist], str]]:
        """Call the figure function, yield the artists that it added and its caption, then remove them."""
        fixed_artists = {child for ax in self.all_axes for child in ax.get_children()}
        saved_state = [(ax, ax.get_title(), list(ax.containers)) for ax in self.all_axes]

        def get_added_artists() -> list[Artist]:
            return [
                child for ax in self.all_axes for child in ax.get_children() if child not in fixed_artists
            ]

        values = {name: c.values[k] for (name, c), k in zip(self.controls.items(), setting, strict=True)}
        try:
            for ax in self.all_axes:
                ax.set_prop_cycle(None)
            caption = self.function(*self.axes, **values)
            old_titles = {ax.title: title for ax, title, _ in saved_state if ax.get_title() != title}
            if any(old_titles.values()):
                raise ValueError("Set a panel's title either before explore or in figure_function, not both.")
            yield [*get_added_artists(), *old_titles], _format_caption(caption)
        except Exception as error:
            error.add_note(f"The experiment's settings were {values}.")
            raise
        finally:
            for artist in get_added_artists():
                if artist.axes:  # removing a contour set also removes its labels
                    artist.remove()
            for ax, title, containers in saved_state:
                ax.title.set_text(title)
                ax.containers[:] = containers

    def render_frame(self, setting: Setting) -> tuple[list[Pixels], str]:
        """Return the image of each panel, and the caption."""
        buffers = [np.asarray(get_canvas(ax).buffer_rgba()) for ax in self.axes]
        with self._add_artists(setting) as (artists, caption):
            if self._get_axes_state() != self.axes_state:
                raise ValueError("figure_function must not change axis limits, scales or labels.")
            if missing_labels := self._get_legend_labels() - self.legend_labels:
                raise ValueError(
                    f"The legend is created once and lacks {missing_labels}. Use the same labels at every "
                    "setting, or add them before explore with ax.plot([], [], label=...)."
                )
            for buffer, background in zip(buffers, self.backgrounds, strict=True):
                buffer[:] = background
            for artist in sorted(artists, key=Artist.get_zorder):
                artist.draw(get_canvas(artist).get_renderer())
        return [buffer.copy() for buffer in buffers], caption

    def _render_view(self, setting: Setting) -> tuple[bytes, str]:
        images, caption = self.render_frame(setting)
        return figures.encode_png(figures.tile_panels(images), compress_level=1), escape(caption)

    def _update_view(self, _change: object = None) -> None:
        try:
            self.image.value, self.caption.value = self._render_view(tuple(w.index for w in self.inputs))
        except KeyboardInterrupt:
            self._show_error("<b>Stopped before this setting was drawn.</b> Move a control to draw again.")
        except Exception as error:  # Jupyter only logs an exception in a callback
            self._show_error(f"<b>The figure could not be updated.</b> {escape(repr(error))}")
            raise

    def _show_error(self, message: str) -> None:
        """Show ``message`` under the background alone, so that no stale frame remains."""
        self.image.value = figures.encode_png(figures.tile_panels(self.backgrounds))
        self.caption.value = message

    def close(self) -> None:
        """Free the widgets, which the kernel and the front end would otherwise keep."""
        for widget in (self.widget, *self.widget.children):
            for model in filter(None, (widget.layout, getattr(widget, "style", None), widget)):
                model.close()

    def build_page_data(self, alt: str) -> dict[str, object]:
        """Return the ``PAGE_MIME`` payload. Each frame is transparent where it equals the background."""
        preview_settings = select_preview_settings(self.shape, self.default_setting)
        frames: list[dict[str, object] | None] = []
        for setting in product(*map(range, self.shape)):
            if figures.get_build_mode() == "draft" and setting not in preview_settings:
                frames.append(None)
                continue
            images, caption = self.render_frame(setting)
            for image, background in zip(images, self.backgrounds, strict=True):
                pixels = image.view(np.uint32)
                pixels *= pixels != background.view(np.uint32)
            frames.append({"panels": [figures.encode_base64(image) for image in images], "caption": caption})
        controls = [
            {"label": c.label, "texts": c.texts, "default": c.default, "slider": isinstance(c, Slider)}
            for c in self.controls.values()
        ]
        return figures.build_page_data(self.backgrounds, alt) | {"frames": frames, "controls": controls}

    def verify_controls(self) -> None:
        """Move each control to both ends and back, and assert that the initial frame is reproduced."""
        for widget, default in zip(self.inputs, self.default_setting, strict=True):
            for index in () if figures.get_build_mode() == "draft" else (0, len(widget.options) - 1, default):
                widget.index = index
        self._update_view()
        if (self.image.value, self.caption.value) != self.initial_view:
            raise AssertionError(
                f"{self.function} no longer draws its initial frame: a later cell overwrote a name that it "
                "uses, or it samples random numbers without reseeding."
            )


def select_preview_settings(shape: list[int], default: Setting) -> list[Setting]:
    """Return the default, each control at its ends and middle, and all controls at each end."""
    varied = [(*default[:k], i, *default[k + 1 :]) for k, n in enumerate(shape) for i in (0, n // 2, n - 1)]
    return list(dict.fromkeys([default, *varied, (0,) * len(shape), tuple(n - 1 for n in shape)]))


def _format_caption(caption: object) -> str:
    """Write negative numbers with a Unicode minus sign, as the axes and the sliders do."""
    return "" if caption is None else re.sub(r"(?<![^\s(])-(?=\d)", "−", str(caption))


def _create_input(control: Control) -> ipywidgets.ValueWidget:
    widget_class = ipywidgets.SelectionSlider if isinstance(control, Slider) else ipywidgets.RadioButtons
    layout, style = {"width": "36em", "max_width": "95%", "flex": "none"}, {"description_width": "initial"}
    return widget_class(
        options=control.texts, index=control.default, description=control.label, layout=layout, style=style
    )
