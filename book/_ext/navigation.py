"""The links under a chapter's title: to its experiments, the kit, its notebook and the repository."""

import os
import re
from base64 import b64encode
from html import escape

import nbformat
from sphinx.errors import ConfigError


def get_repository_url() -> str | None:
    """Validate and return ``ACBOOK_REPOSITORY``, without a trailing ``.git`` or slash."""
    if not (url := os.environ.get("ACBOOK_REPOSITORY")):
        return None
    if not (match := re.fullmatch(r"(https://[\w.-]+(?:/[\w.-]+?){2,})(?:\.git)?/?", url)):
        raise ConfigError(f"REPOSITORY must have the form https://host/owner/name; got {url!r}.")
    return match[1]


def render_links(filename: str, notebook: nbformat.NotebookNode, page_html: str) -> str:
    # A page opened from file:// can download a data URL, but not another file.
    data_url = (
        f"data:application/x-ipynb+json;base64,{b64encode(nbformat.writes(notebook).encode()).decode()}"
    )
    links = [
        '<a href="running.html">get the kit</a>',
        f'<a href="{data_url}" download="{escape(filename)}">save this notebook</a>',
    ]
    if repository_url := get_repository_url():
        links.append(f'<a href="{repository_url}">repository</a>')
    html = f"<span>Run it yourself: {' · '.join(links)}</span>"
    if numbers := re.findall(r'id="experiment-(\d+)" tabindex', page_html):
        links = [f'<a href="#experiment-{k}" aria-label="Go to experiment {k}">{k}</a>' for k in numbers]
        html = f"<span>Go to experiment {' '.join(links)}</span>{html}"
    return f'<nav class="ac-bar" aria-label="This chapter">{html}</nav>'
