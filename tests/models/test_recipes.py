"""The recipes of docs/models.md run, and print what their comments say."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

PAGE = (Path(__file__).resolve().parents[2] / "docs/models.md").read_text("utf8")
SCRIPT = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    printed = []
    names = {"printed": printed, "print": lambda *values: printed.append(values)}
    with contextlib.chdir(tmp_path_factory.mktemp("recipes")):
        for filename, text in re.findall(r"`(\w+\.csv)`[^`]*```text\n(.*?)```", PAGE, re.DOTALL):
            Path(filename).write_text(text)
        exec(SCRIPT, names)
    return names


def test_printed_values_match_the_comments(recipes):
    comments = re.findall(r"^print\(.*  # (.*)$", SCRIPT, re.MULTILINE)
    assert [
        " ".join(x if isinstance(x, str) else f"{x:.5g}" for x in line) for line in recipes["printed"]
    ] == comments


@pytest.mark.parametrize("change", [lambda table: table[1:], lambda table: table.replace("repair", "fix")])
def test_a_missing_or_misspelt_row_of_the_reward_table_is_refused(recipes, change):
    with pytest.raises(ValueError, match="is not a number"):
        recipes["load_with_rewards"](recipes["transitions"], change(recipes["rewards"]))


def test_the_neural_gradient_matches_finite_differences(recipes):
    f, W1, W2 = (recipes[name] for name in ("value_and_gradients", "W1", "W2"))
    _, G1, G2 = f(W1, W2)
    rng = np.random.default_rng(1)
    H1, H2 = 1e-6 * rng.normal(size=W1.shape), 1e-6 * rng.normal(size=W2.shape)
    assert_allclose(f(W1 + H1, W2)[0] - f(W1 - H1, W2)[0], 2 * np.vdot(G1, H1), rtol=1e-6)
    assert_allclose(f(W1, W2 + H2)[0] - f(W1, W2 - H2)[0], 2 * np.vdot(G2, H2), rtol=1e-6)
