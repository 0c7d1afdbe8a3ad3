"""Models given as rows: every form gives the same model, and ambiguous input is refused."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import acbook as ac

HEADINGS = ["state", "action", "next_state", "probability", "reward", "terminated"]
ROWS = [
    (1, 0, 0, 0.25, 8, True),
    (0, 0, 1, 0.5, 1, False),
    (1, 0, 0, 0.75, 0, False),
    (0, 1, 0, 1.0, 0.5, False),
    (0, 0, 1, 0.25, -1, False),
    (0, 0, 1, 0.25, 1, False),
    (0, 0, 0, 0.0, 7, False),
]
FRAME = pd.DataFrame(ROWS, columns=HEADINGS)
TEXT = FRAME.to_csv(index=False)
FORMS = {
    "tuples": lambda: ROWS,
    "reversed iterator": lambda: reversed(ROWS),
    "array": lambda: np.array(ROWS),
    "float32": lambda: np.array(ROWS, dtype=np.float32),
    "frame": lambda: FRAME,
    "frame in another order": lambda: FRAME[HEADINGS[::-1]],
    "frame without headings": lambda: pd.DataFrame(ROWS),
    "frame with other headings": lambda: FRAME.set_axis(
        ["S", "Action ", "Next State", "prob.", "Reward ($)", "is_done"], axis=1
    ),
    "frame without headings, as named tuples": lambda: pd.DataFrame(ROWS).itertuples(index=False),
    "tuples with empty rows": lambda: [[], *ROWS[:2], ("",) * 6, (None,) * 3, *ROWS[2:]],
    "nullable frame": FRAME.convert_dtypes,
    "records": lambda: FRAME[HEADINGS[::-1]].to_records(index=False),
    "named tuples": lambda: FRAME[HEADINGS[::-1]].itertuples(index=False),
    "dict of columns": lambda: FRAME.to_dict("list"),
    "text": lambda: csv.DictReader(io.StringIO(TEXT.replace(",", ", "))),
}
NAMED = [("home", "go", "away", 1, 0), ("home", "stay", "home", 1, 1), ("away", "go", "goal", 1, 4)]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_outcomes(form):
    mdp = ac.MDP.from_transitions(form(), 0.9)
    assert [column.tolist() for column in mdp.outcomes] == [
        [0, 2, 3, 5, 5, 5, 5],
        [1, 1, 0, 0, 2],
        [0.25, 0.75, 1, 0.75, 0.25],
        [-1, 1, 0.5, 0, 8],
    ]
    assert mdp.R.tolist() == [[0.5, 0.5], [2, -np.inf], [0, 0]]
    assert mdp.transitions.data.tolist() == [1, 1, 0.75, 0.25]
    assert mdp.state_names == ("0", "1", "end")


def test_two_equal_rows_do_not_double_the_reward():
    assert pytest.approx(2) == ac.optimal(ac.MDP.from_transitions([(0, 0, 0, 0.5, 1)] * 2, 0.5)).J


@pytest.mark.parametrize("start", ["home", {"home": 1}, pd.Series({"away": 0, "home": 1}), [1, 0, 0]])
@pytest.mark.parametrize("terminal", ["goal", ["goal"], [False, False, True]])
def test_labels_name_the_states_everywhere(start, terminal):
    mdp = ac.MDP.from_transitions(NAMED, 0.5, start=start, terminal=terminal)
    assert (mdp.state_names, mdp.action_names) == (("home", "away", "goal"), ("go", "stay"))
    assert_allclose([ac.optimal(mdp).J, *ac.optimal(mdp).v], [2, 2, 4, 0])


def test_names_set_the_order_of_labels_and_rename_numbers():
    order = {"state_names": iter(["goal", "away", "home"]), "action_names": ["stay", "go"]}
    mdp = ac.MDP.from_transitions(NAMED, terminal="goal", **order)
    assert mdp.R.tolist() == [[0, 0], [-np.inf, 4], [1, 0]]
    assert ac.MDP.from_transitions(ROWS, state_names=["a", "b"]).state_names == ("a", "b", "end")


def test_numbers_are_labels_too():
    rows = [(10, 5, 2, 1, 1), (2, 5, "3", 1, 2)]
    mdp = ac.MDP.from_transitions(rows, 1, start=10, terminal=[3])
    assert (mdp.state_names, ac.optimal(mdp).J) == (("2", "3", "10"), 3)


def test_tuples_are_labels_too():
    mdp = ac.MDP.from_transitions([((0, 0), "up", (0, 1), 1, 3)], 1, start=(0, 0), terminal=(0, 1))
    assert (mdp.state_names, ac.optimal(mdp).J) == (("(0, 0)", "(0, 1)"), 3)


@pytest.mark.parametrize(
    ("next_state", "names"), [("goal", ("a", "goal")), ("a", ("a", "end")), (None, ("a", "end"))]
)
def test_a_state_is_appended_only_if_a_flagged_row_has_no_terminal_next_state(next_state, names):
    mdp = ac.MDP.from_transitions([("a", 0, "a", 0.5, 1, False), ("a", 0, next_state, 0.5, 3, True)], 1)
    assert (mdp.state_names, mdp.end_appended) == (names, "end" in names)
    assert_allclose(ac.optimal(mdp).J, 4)


def test_shuffled_rows_of_a_random_model_give_its_arrays():
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(6), (6, 3)), rng.normal(size=(6, 3, 6))
    rows = [
        (*k, P[k] * share, R[k] + noise)
        for k in np.ndindex(P.shape)
        for share, noise in [(0.2, 4), (0.8, -1)]
    ]
    mdp = ac.MDP.from_transitions(rng.permutation(rows))
    assert_allclose(mdp.P, P)
    assert_allclose(mdp.R, (P * R).sum(axis=-1))
    assert_array_equal(np.diff(mdp.outcomes.first), 12)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("model.csv", {}, "see pandas.read_csv"),
        ([], {}, "one or more rows"),
        (FRAME[:0], {}, "one or more rows"),
        ((0, 0, 0, 1, 1), {}, "row 0 is 0"),
        ([(0, 0, 1, 0)], {}, "row 0 is (0, 0, 1, 0)"),
        ([*ROWS, ROWS[0][:5]], {}, "row 7 is"),
        (pd.read_csv(io.StringIO(TEXT.partition("\n")[2])), {}, "header=None"),
        (pd.read_csv(io.StringIO(TEXT.replace(",", ";"))), {}, "pass it to read_csv as sep"),
        (FRAME[HEADINGS[:5]].reset_index(), {}, "unknown headings ['index']"),
        (FRAME.set_axis(["s", "a", "prob", "goes", "r", "done"], axis=1), {}, "no column for next_state"),
        ([(0, 0, 0, "half", 1)], {}, "Row 0, (0, 0, 0, 'half', 1), has a probability that is not a number"),
        ([(0, 0, 0, 1, 1, "maybe")], {}, "'maybe'), has a terminated flag that is not"),
        ([(0, 0, np.nan, 1, 1)], {}, "lacks a state, an action or a next state"),
        ([([0, 1], 0, 0, 1, 1)], {}, "Each label must be"),
        ([("a", "go", "a", 1, np.nan)], {}, "has a reward that is not a number"),
        (
            [("a", "go", "a", 1.5, 0), ("a", "go", "a", -0.5, 0)],
            {},
            "Row 1, ('a', 'go', 'a', -0.5, 0), has a negative probability",
        ),
        ([("a", "go", "a", 1, 0)] * 2, {}, "(state a, action go) sums to 2"),
        (NAMED, {}, "pass terminal=['goal']; if not, check its spelling"),
        (NAMED, {"terminal": [2]}, "terminal names 2, which is not among"),
        (NAMED, {"terminal": "goal", "start": "Home"}, "start names 'Home'"),
        (NAMED, {"state_names": ["x", "y", "z"]}, "state_names must list each state"),
        ([(0, 0, 1, 1, 0), (1, 0, 2, 1, 0)], {"terminal": [0, 0, 1]}, "looks like a mask"),
        ([(k, k, k, 1, 0) for k in range(20_000)], {}, "20,000 distinct actions would need"),
    ],
)
def test_ambiguous_rows_are_refused(rows, options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        ac.MDP.from_transitions(rows, **options)
