"""The manual's examples run, and its links resolve."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = ["cupy", "gymnasium", "ipywidgets", "matplotlib", "numba", "llvmlite", "pandas"]


@pytest.mark.parametrize("page", ["README.md", "docs/mean-field.md", "docs/rules.md", "docs/simulate.md"])
def test_examples_print_what_their_comments_say_and_need_no_extra(page):
    script = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf8"), re.DOTALL))
    # NumPy alone would take minutes over the long runs of the other pages.
    absent = EXTRAS if page == "README.md" else [name for name in EXTRAS if name != "llvmlite"]
    without_extras = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    printed = subprocess.check_output([sys.executable, "-c", without_extras + script], text=True).splitlines()
    assert printed == re.findall(r"^print\(.*  # ([^:\n]*)", script, re.MULTILINE)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
