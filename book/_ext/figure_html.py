"""Convert the ``PAGE_MIME`` payload of a figure or an experiment to HTML and image files."""

import json
from base64 import b64decode
from hashlib import sha256
from html import escape
from pathlib import Path

import numpy as np

FRAME_DIRECTORY = "_frames"


def get_filename(image: str) -> str:
    """Return a content hash, so that identical frames are stored once."""
    return sha256(image.encode()).hexdigest()[:16] + ".png"


def write_images(figure: dict, directory: Path) -> None:
    for layer in (figure, *figure.get("frames", ())):
        for image in layer["panels"]:
            (directory / get_filename(image)).write_bytes(b64decode(image))


def get_default_frame(figure: dict) -> dict:
    setting = [control["default"] for control in figure["controls"]]
    shape = [len(control["texts"]) for control in figure["controls"]]
    return figure["frames"][np.ravel_multi_index(setting, shape)]


def render_figure(figure: dict, element_id: str, docname: str) -> str:
    """Return the HTML of a static figure, or of an experiment at its default setting."""
    base_url = f"{'../' * docname.count('/')}{FRAME_DIRECTORY}/"
    if "frames" not in figure:
        return f'<div class="ac-figure">{_render_panels(figure, [figure], base_url)}</div>'
    frames = [[list(map(get_filename, frame["panels"])), frame["caption"]] for frame in figure["frames"]]
    data = {"baseUrl": base_url, "frames": frames, "texts": [c["texts"] for c in figure["controls"]]}
    controls = (_render_control(c, f"{element_id}-control-{k}") for k, c in enumerate(figure["controls"]))
    default_frame = get_default_frame(figure)
    return (
        f'<div class="ac-figure ac-experiment tex2jax_ignore" id="{element_id}" tabindex="-1" '
        f'data-experiment="{escape(json.dumps(data))}">'
        f"{_render_panels(figure, [figure, default_frame], base_url)}"
        f'<div class="ac-controls">{"".join(controls)}</div>'
        f'<p class="ac-caption" aria-live="polite">{escape(default_frame["caption"])}</p></div>'
    )


def _render_panels(figure: dict, layers: list[dict], base_url: str) -> str:
    """Each panel is a stack of images: the background and, in an experiment, the frame."""
    size = f'width="{figure["width"]}" height="{round(figure["width"] / figure["ratio"])}"'
    html = f'<div class="ac-panels" role="img" aria-label="{escape(figure["alt"])}">'
    for images in zip(*(layer["panels"] for layer in layers), strict=True):
        tags = (
            f'<img src="{base_url}{get_filename(image)}" alt="" {size} loading="lazy">' for image in images
        )
        html += f'<span class="ac-panel">{"".join(tags)}</span>'
    return html + "</div>"


def _render_control(control: dict, element_id: str) -> str:
    label, default = escape(control["label"]), control["default"]
    texts = list(map(escape, control["texts"]))
    if control["slider"]:
        return (
            f'<div class="ac-control"><label for="{element_id}">{label}</label><span class="ac-inputs">'
            f'<input id="{element_id}" type="range" min="0" max="{len(texts) - 1}" value="{default}">'
            f'<span class="ac-value" aria-hidden="true">{texts[default]}</span></span></div>'
        )
    buttons = "".join(
        f'<label><input type="radio" name="{element_id}" value="{k}"{" checked" * (k == default)}> '
        f"{text}</label>"
        for k, text in enumerate(texts)
    )
    return (
        f'<div class="ac-control" role="radiogroup" aria-labelledby="{element_id}">'
        f'<span id="{element_id}">{label}</span><span class="ac-inputs">{buttons}</span></div>'
    )
