"""Write the search index: the text and URL of each section, result, exercise, citation and API entry.

Sphinx's search indexes only whole pages, and cannot show excerpts from ``file://``.
``_static/searchtools.js`` replaces its script.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from bs4 import BeautifulSoup, Tag
from sphinx.application import Sphinx

PASSAGE_SELECTOR = "section, .proof:has(.caption-number), .exercise, .citation, dl.py"
EXCLUDED_SELECTOR = ".solution, .cell, .headerlink, .ac-bar, .backrefs, .toctree-wrapper, .citation .label"
GLOSSARY_DOCNAME, SYNONYM_PREFIX = "book/glossary", "Also called:"
GLOSSARY_BOOST, DEFINITION_BOOST, RESULT_BOOST = 25, 12, 6  # a query word in a title scores 20
SYMBOLS = {"le": "≤", "ge": "≥", "ne": "≠", "to": "→", "in": "∈", "mid": "|", "cdot": "·", "nabla": "∇"}
SYMBOLS |= {"sum": "Σ", "infty": "∞", "top": "T", "ell": "ℓ", "sqrt": "√", "log": "log"}


def disable_sphinx_search(app: Sphinx) -> None:
    if app.builder.format == "html":
        app.builder.search = False  # type: ignore[attr-defined]
        app.config.html_additional_pages["search"] = "search.html"


def write_index(site_directory: Path, docnames: list[str]) -> None:
    passages = [passage for docname in docnames for passage in extract_passages(site_directory, docname)]
    (site_directory / "passages.js").write_text(f"showSearchResults({json.dumps(passages)});")
    for filename in ("searchindex.js", "_static/language_data.js"):
        (site_directory / filename).write_text("// The theme loads this file. The index is passages.js.")


def extract_passages(site_directory: Path, docname: str) -> Iterator[dict[str, object]]:
    html = (site_directory / f"{docname}.html").read_text("utf8")
    article = BeautifulSoup(html[html.index("<article") : html.rindex("</article>")], "html.parser")
    for element in article.select(EXCLUDED_SELECTOR):
        element.extract()
    page_title, entries = get_text(article.h1), []
    for formula in article.select("span.math"):
        formula.string = convert_tex(formula.get_text())
    for formula in article.select("div.math"):
        if number := formula.select_one(".eqno"):
            entries.append((f"Equation {get_text(number)}", formula["id"], formula.find_previous("p")))
        formula.replace_with(" [formula] ")
    for element in reversed(article.select(PASSAGE_SELECTOR)):  # extract children before their parents
        if element.css.match(".citation"):
            entries.append(
                (re.split(r"(?<=\w\w)\. ", get_text(element))[0], element["id"], element.extract())
            )
        elif heading := element.select_one(":scope > :is(h1, h2, h3, h4, .admonition-title, dt)"):
            title = str(heading.get("id", "")) if heading.name == "dt" else get_text(heading)
            entries.append((title, heading.extract().get("id") or element.get("id") or "", element.extract()))
    for title, anchor, body in reversed(entries):
        names, boost = [title], 0
        if docname == GLOSSARY_DOCNAME and body:
            boost = GLOSSARY_BOOST
            if (first_paragraph := get_text(body.p)).startswith(SYNONYM_PREFIX):
                names += first_paragraph.removeprefix(SYNONYM_PREFIX).strip(" .").split("; ")
        elif body and body.css.match(".proof"):
            boost = DEFINITION_BOOST if body.css.match(".definition, .algorithm") else RESULT_BOOST
            names += title.removesuffix(")").split(" (", 1)
        url = f"{docname}.html#{anchor}"
        yield {"names": names, "page": page_title, "url": url, "text": get_text(body), "boost": boost}


def get_text(element: Tag | None) -> str:
    return " ".join(element.get_text().split()) if element else ""


def convert_tex(tex: str) -> str:
    """Approximate a formula in Unicode, keeping Greek letters, accents and the commonest symbols."""

    def convert_command(match: re.Match[str]) -> str:
        name = match[1].replace("var", "").replace("ambda", "amda")  # Unicode's spelling
        try:
            return unicodedata.lookup(
                f"GREEK {'CAPITAL' if match[1][0].isupper() else 'SMALL'} LETTER {name}"
            )
        except KeyError:
            return SYMBOLS.get(match[1], "")

    for accent, combining_mark in {"bar": "\u0304", "hat": "\u0302", "dot": "\u0307"}.items():
        tex = re.sub(rf"\\{accent}\b ?\{{?(\\[a-z]+|\w)", rf"\1{combining_mark}", tex)
    return re.sub(r"\\.|[{}]", "", re.sub(r"\\([A-Za-z]+)", convert_command, tex))
