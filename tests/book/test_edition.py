"""The reader's edition of the real book, and the directory to which ``make lab`` writes it."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_notebook, new_output

from book._ext.edition import build_edition, list_docnames
from tools.chapter_mutations import ROOT
from tools.lab import write_notebooks

parametrize_pages = pytest.mark.parametrize("name", [Path(docname).name for docname in list_docnames(ROOT)])


@pytest.fixture(scope="module")
def edition():
    return build_edition(ROOT)


def get_sources(notebook, kind):
    return [cell.source for cell in notebook.cells if cell.cell_type == kind]


@parametrize_pages
def test_page_has_no_sphinx_markup_and_every_link_resolves(edition, name):
    notebook = edition[f"{name}.ipynb"]
    nbformat.validate(notebook)
    prose = re.sub(r"(?s)```\w+\n.*?```", "", "\n".join(get_sources(notebook, "markdown")))
    assert re.findall(r"(?m)\{[\w:]+\}`.*|^\s*(?::::|```\{|\(\S+\)=).*|\$\$ \(.*", prose) == []
    prose = re.sub(r"(?s)\$\$.*?\$\$|\$.*?\$|`.*?`", "x", prose)
    for file, cell in re.findall(r"\]\((?!https?:)(.*?)(?:#cell-id=(.*?))?\)", prose):
        assert file in list(edition)
        assert cell in ["", *(cell.id for cell in edition[file].cells)]


@parametrize_pages
def test_numbering_matches_the_site(edition, book_site, name):
    page = BeautifulSoup((book_site / f"book/{name}.html").read_text("utf8"), "html.parser")
    prose = "\n".join(get_sources(edition[f"{name}.ipynb"], "markdown"))
    titles = "\n".join(title.get_text() for title in page.select(".admonition-title"))
    number_pattern = r"([A-Z][a-z]+ [\dP]+\.\d+)"
    boxes = re.findall(rf"(?m)^(?:<div.*\n\n\*\*|### ){number_pattern}", prose)
    assert boxes == re.findall(rf"(?m)^{number_pattern}", titles)
    assert re.findall(r"\\tag\{(.*?)\} \$\$", prose) == [e.text.strip("()#") for e in page.select(".eqno")]


def test_kit_installs_every_package_that_the_chapters_import(edition):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf8"))["project"]
    installed = {
        re.match(r"\w+", r)[0] for r in project["dependencies"] + project["optional-dependencies"]["lab"]
    }
    imported = set()
    for code in (source for notebook in edition.values() for source in get_sources(notebook, "code")):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    transitive_dependencies = {"IPython", "mpl_toolkits"}
    assert imported - installed - sys.stdlib_module_names <= transitive_dependencies


def test_edited_notebooks_are_never_overwritten(tmp_path):
    names = ["edited", "run", "broken", "deleted", "unrelated"]

    def create_edition(code):
        return {name: new_notebook(cells=[new_code_cell(code)]) for name in names}

    (tmp_path / "unrelated").write_text("It was here first.")
    assert write_notebooks(create_edition("old"), tmp_path) == ["unrelated"]
    nbformat.write(create_edition("modified")["edited"], tmp_path / "edited")
    executed_notebook = create_edition("old")["run"]
    executed_notebook.cells[0].outputs = [new_output("stream", text="a result")]
    nbformat.write(executed_notebook, tmp_path / "run")
    (tmp_path / "broken").write_text("{")
    (tmp_path / "deleted").unlink()

    assert write_notebooks(create_edition("old"), tmp_path) == ["unrelated"]
    assert "a result" in (tmp_path / "run").read_text()
    for _ in range(2):
        assert write_notebooks(create_edition("new"), tmp_path) == ["edited", "broken", "unrelated"]
    expected_contents = {
        "edited": '"modified"',
        "run": '"new"',
        "broken": "{",
        "deleted": '"new"',
        "unrelated": "here first",
    }
    assert all(text in (tmp_path / name).read_text() for name, text in expected_contents.items())


def test_manifest_of_release_2_is_still_understood(tmp_path):
    nbformat.write(new_notebook(cells=[new_code_cell("old")]), tmp_path / "one")
    old_hash = "ed2c1243d45f0ecdb44e35ce7964535c9713b4650668f80d2db8b00bde42085e"
    (tmp_path / ".handed-out.json").write_text(f'{{"one": "{old_hash}"}}')
    assert write_notebooks({"one": new_notebook(cells=[new_code_cell("new")])}, tmp_path) == []


def test_kit_rejects_an_older_python_before_installing(tmp_path):
    script = shutil.copy(ROOT / "book/_kit/start.py", tmp_path)
    source = f"import runpy, sys; sys.version_info = (3, 14); runpy.run_path({script!r}, run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.returncode and "needs Python 3.15 or newer" in result.stderr
    assert not (tmp_path / ".venv").exists()
