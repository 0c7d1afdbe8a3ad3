"""The controls, ``explore``, ``draw``, ``limits`` and ``listing``."""

from base64 import b64decode
from functools import cache
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from random_models import build_random_mdp

import acbook as ac
from acbook.notebook import Choice, Slider, draw, explore, figures, limits, listing, listings, panels, show
from acbook.notebook.experiment import Experiment

GRID = np.linspace(0, 1, 8)


def test_slider_texts_are_short_and_distinct():
    slider = Slider("x", np.linspace(-0.3, 0.6, 10), default=0.22)
    assert slider.texts[2:5] == ["−0.1", "0", "0.1"]
    assert slider.values[slider.default] == 0.2
    assert Slider("n", 10 ** np.arange(9)).texts[4] == "10,000"
    assert len(set(Slider("γ", 1 - np.geomspace(0.1, 1e-5, 9)).texts)) == 9


@pytest.mark.parametrize(
    "create_object",
    [
        lambda: Slider("x", range(8)),
        lambda: Slider("x", [0] * 9),
        lambda: Choice("x", ["only"]),
        lambda: Choice("x", ["a", "b"], default="c"),
        lambda: panels(5),
        lambda: show(panels(), alt=" "),
        lambda: explore(print, panels(), alt="x", a=Slider("a", range(16)), b=Slider("b", range(16))),
        lambda: draw(ac.examples.gridworld()[0]),
        lambda: draw(ac.examples.ring()[0], positions=[[0, 0], [0, 0], [1, 1]]),
    ],
)
def test_invalid_figures_and_controls_raise(create_object):
    with pytest.raises(ValueError):
        create_object()


def create_experiment(function):
    ax = panels()
    ax.plot([0, 1], [1, 0], label="fixed")
    ax.set(xlim=(0, 1), ylim=(0, 1))
    return Experiment(function, [ax], {"k": Slider("k", np.linspace(0.1, 1, 10), default=0.5)})


@pytest.mark.parametrize(
    "plot",
    [
        lambda ax, k: ax.plot(GRID, k * GRID, label="moving"),
        lambda ax, k: ax.bar(GRID, k * GRID, 0.1, label="bars"),
        lambda ax, k: ax.errorbar(GRID, k * GRID, 0.1),
        lambda ax, k: ax.clabel(ax.contour(GRID, GRID, k * GRID + GRID[:, None])),
        lambda ax, k: ax.imshow([[k, 0]], extent=(0, 1, 0, 1), aspect="auto", vmin=0, vmax=1),
        lambda ax, k: ax.set_title(f"k = {k}"),
    ],
)
def test_frame_follows_its_setting_and_removes_its_artists(plot):
    experiment = create_experiment(lambda ax, k: plot(ax, k) and None)
    initial_image = experiment.image.value
    experiment.inputs[0].index = 9
    assert experiment.image.value != initial_image
    experiment.inputs[0].index = 4
    assert experiment.image.value == initial_image
    assert (figures.render_panel(experiment.axes[0]) == experiment.backgrounds[0]).all()


def test_frame_composited_on_its_background_equals_a_full_render():
    def draw_line(ax, k):
        ax.plot([0.1, 0.9], [0.1, 0.9 * k], color="blue")

    experiment = create_experiment(draw_line)
    data = experiment.build_page_data("alt")
    background, frame = (
        Image.open(BytesIO(b64decode(part["panels"][0]))).convert("RGBA")
        for part in (data, data["frames"][7])
    )
    draw_line(experiment.axes[0], 0.8)
    difference = np.asarray(Image.alpha_composite(background, frame), int) - figures.render_panel(
        experiment.axes[0]
    )
    assert abs(difference).max() < 32  # quantisation error, out of 255


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ax, k: ax.set_ylim(0, k), "must not change axis limits"),
        (lambda ax, k: ax.plot(GRID, label=f"k = {k}"), "legend is created once"),
        (lambda ax, k: 1 / (k - 1), "division by zero"),
    ],
)
def test_error_at_another_setting_is_raised_and_displayed(function, message):
    experiment = create_experiment(function)
    with pytest.raises((ValueError, ZeroDivisionError), match=message):
        experiment.inputs[0].index = 9
    assert message in experiment.caption.value


def capture_display(function, *arguments):
    bundles = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "display", lambda bundle, **_: bundles.append(bundle))
        function(*arguments)
    return bundles[0]


def test_draw_lists_every_transition_and_does_not_parse_names_as_tex():
    P = [[[0.75, 0.25], [0, 1]], [[0, 1], [0, 1]]]
    mdp = ac.MDP(
        P, [[1 / 3, -np.inf], [0, 0]], terminal=[1], state_names=[r"$\bad$", "end"], action_names=["$^$", "b"]
    )
    text = capture_display(draw, mdp)["text/plain"]
    assert text.endswith(r"$\bad$ to $\bad$ ($^$ r = 1/3, P = 0.75); $\bad$ to end ($^$ r = 1/3, P = 0.25).")


def test_draw_labels_a_random_reward_as_a_mean():
    rows = [("a", "go", "b", 0.5, 0), ("a", "go", "b", 0.5, 4), ("b", "go", "a", 1, 2)]
    text = capture_display(draw, ac.MDP.from_transitions(rows))["text/plain"]
    assert text.endswith("a to b (mean r = 2); b to a (r = 2).")


@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.integers(0, 99), st.integers(1, 6), st.integers(1, 3))
def test_draw_crops_nothing(seed, state_count, action_count):
    bundle = capture_display(draw, build_random_mdp(seed, state_count, action_count, 0.9))
    pixels = np.asarray(Image.open(BytesIO(b64decode(bundle["image/png"]))).convert("RGBA"))
    assert pixels.min() < 100
    assert (pixels[[0, -1]] == 255).all() and (pixels[:, [0, -1]] == 255).all()


@pytest.mark.parametrize(
    ("arrays", "log", "expected"),
    [
        (([0, np.nan, 4], [[-np.inf, 20]], 3), False, (-1, 21)),
        (([-5, 0, 1, 1e20],), True, (0.1, 1e21)),
        (([-10, -10 + 1e-14],), False, (-11, -9)),
        (([np.nan],), False, (-0.5, 0.5)),
        (([0],), True, (10**-0.5, 10**0.5)),
    ],
)
def test_limits_contain_the_finite_values(arrays, log, expected):
    assert limits(*arrays, log=log) == pytest.approx(expected)


def test_listing_omits_decorators_and_annotations(monkeypatch):
    monkeypatch.setattr(listings, "is_live_kernel", lambda: True)

    @cache
    def add_increment(
        x: int,
        increment: int = 1,
    ) -> int:
        # first
        return x + increment  # second

    bundles = []
    monkeypatch.setattr(listings, "display", lambda bundle, **_: bundles.append(bundle))
    listing(add_increment)
    source = "def add_increment(x, increment=1):\n    # first\n    return x + increment  # second"
    assert bundles == [{"text/plain": source, "text/markdown": f"````python\n{source}\n````"}]
    with pytest.raises(TypeError, match="functions"):
        listing("td")
