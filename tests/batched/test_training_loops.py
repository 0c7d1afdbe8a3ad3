"""The training loops of docs/batched.md learn, for one run or many, on NumPy and on CuPy arrays."""

import contextlib
import io
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from mock_cupy import MockCupy

import acbook as ac

PAGE = (Path(__file__).parents[2] / "docs/batched.md").read_text("utf8")
ALGORITHMS = ["a2c", "ppo", "vtrace", "grpo"]


@pytest.fixture(scope="module")
def page():
    """The variables that the page's code defines, and what it printed."""
    matplotlib.use("Agg")
    variables, output = {}, io.StringIO()
    with contextlib.redirect_stdout(output):
        exec(
            "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)).replace("plt.show()", ""),
            variables,
        )
    return variables | {"output": output.getvalue()}


def train_policy(page, algorithm, runs, updates, xp=np):
    """Return the model and the trained logits."""
    mdp = page["tree" if algorithm == "grpo" else "mdp"]
    collector, train = ac.RolloutCollector(mdp, runs, envs=8, time_limit=100), page[f"train_{algorithm}"]
    logits = xp.zeros((runs, *mdp.R.shape))
    if algorithm == "ppo":
        actor, critic = page["actor"], page["critic"]
        theta, w = (
            xp.asarray(actor.init_parameters(runs, 1, 0.01)),
            xp.asarray(critic.init_parameters(runs, 2)),
        )
        train(collector, actor, critic, theta, w, updates)
        return mdp, actor.forward(theta)
    second = ac.compute_softmax(logits, mdp) if algorithm == "grpo" else xp.zeros((runs, mdp.n_states))
    train(collector, logits, second, updates)
    return mdp, logits


def test_page_prints_what_its_comment_says(page):
    assert page["output"].split() == re.search(r"^ +print.*# (.*)", PAGE, re.MULTILINE)[1].split(", then ")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_loop_closes_most_of_the_gap_to_the_optimum(page, algorithm):
    mdp, logits = train_policy(page, algorithm, runs=4, updates=100 if algorithm == "ppo" else 500)
    initial, final = (ac.evaluate_table(mdp, ac.compute_softmax(x, mdp)).J for x in (0 * logits, logits))
    assert np.all(final - initial > 0.5 * (ac.optimal(mdp).J - initial))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_single_run_equals_the_first_of_many(page, algorithm):
    single, many = (train_policy(page, algorithm, runs, updates=5)[1] for runs in (1, 20))
    np.testing.assert_allclose(single, many[:1], atol=1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_cupy_loop_matches_numpy_and_stays_on_the_device(page, algorithm, cupy):
    expected = train_policy(page, algorithm, runs=3, updates=3)[1]
    downloads = cupy.downloaded_sizes if isinstance(cupy, MockCupy) else []
    actual = train_policy(page, algorithm, runs=3, updates=3, xp=cupy)[1]
    assert isinstance(actual, cupy.ndarray) and not downloads
    np.testing.assert_allclose(cupy.asnumpy(actual), expected, atol=1e-11)


def test_jax_recipe_learns(page):
    pytest.importorskip("jax")
    variables, mdp = dict(page), page["mdp"]
    exec(re.search(r"```py\n(.*?)```", PAGE, re.DOTALL)[1], variables)
    initial, final = (
        ac.evaluate_table(mdp, ac.compute_softmax(x * variables["logits"], mdp)).J for x in (0, 1)
    )
    assert np.all(final > initial)
