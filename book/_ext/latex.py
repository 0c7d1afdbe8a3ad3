"""Adapt the doctree to the LaTeX builder."""

from book._ext.figure_html import get_default_frame
from book._ext.numbering import get_chapter_number
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.environment import BuildEnvironment

SETTINGS_PREFIX = "Shown at "


def select_document_class(_app: Sphinx, config: Config) -> None:
    """Jupyter Book's own class loads a font that needs another gigabyte of TeX Live."""
    config.latex_theme = "manual"


def format_settings(figure: dict) -> str:
    """Return the caption that replaces an experiment's controls in print."""
    settings = "; ".join(f"{c['label']}: {c['texts'][c['default']]}" for c in figure["controls"])
    return f"{SETTINGS_PREFIX}{settings}.\n{get_default_frame(figure)['caption']}"


def transform_doctree(app: Sphinx, doctree: nodes.document, _docname: str) -> None:
    if app.builder.format == "latex":
        number_chapters(doctree)
        convert_captions(doctree)
        unwrap_proofs(doctree)
        resolve_references(app.env, doctree)


def create_raw_node(source: str) -> nodes.raw:
    return nodes.raw("", source, format="latex")


def number_chapters(doctree: nodes.document) -> None:
    for page in doctree.findall(addnodes.start_of_file):
        if (number := get_chapter_number(page["docname"])) is not None:
            source = rf"\renewcommand\thechapter{{{number}}}"
            page.insert(
                0, create_raw_node(source + r"\renewcommand\theequation{\thechapter.\arabic{equation}}")
            )


def convert_captions(doctree: nodes.document) -> None:
    """Typeset an experiment's settings as a caption, on the same page as its figure."""
    for block in list(doctree.findall(nodes.literal_block)):
        if block.astext().startswith(SETTINGS_PREFIX):
            caption = nodes.paragraph("", block.astext())
            block.replace_self(
                [create_raw_node(r"\begin{settings}"), caption, create_raw_node(r"\end{settings}")]
            )


def unwrap_proofs(doctree: nodes.document) -> None:
    """Typeset a proof as running text with an end mark, and not as a box with an empty title."""
    for box in list(doctree.findall(nodes.admonition)):
        if "proof" in box["classes"]:
            last_node = box
            while isinstance(last_node, nodes.admonition | nodes.section):
                last_node = last_node[-1]
            (last_node if isinstance(last_node, nodes.paragraph) else box).append(create_raw_node(r"\proved"))
            box.replace_self(nodes.container("", *box.children))


def resolve_references(env: BuildEnvironment, doctree: nodes.document) -> None:
    """Resolve the cross-page references that sphinx-exercise and sphinx-proof leave undefined."""
    for link in list(doctree.findall(addnodes.number_reference)):
        label = link.get("refuri", "").partition("#")[2]
        if label in getattr(env, "sphinx_exercise_registry", ()):
            link.replace_self(create_raw_node(rf"\hyperref[exercise:{label}]{{{link.astext()}}}"))
    for section in doctree.findall(nodes.section):
        # sphinx-proof looks a page up by its title, after smart quotes have been applied.
        if title := env.titles.get(section.get("docname")):
            section["names"].append(title.astext().lower())
