"""CSV files, read by the manual's recipe, give the clean table's result or an error that names the cause."""

import io
import re

import pandas as pd
import pytest

import acbook as ac

HEADER = "state,action,next_state,probability,reward"
HEADER_WITH_FLAG = f"{HEADER},done"
RECIPE = {"dtype": str, "keep_default_na": False, "sep": None, "engine": "python"}


def load_csv(header, rows, read_options=RECIPE, **options):
    """Load a file whose rows are given on one line, separated by " / "."""
    text = "\n".join([header, *rows.split(" / ")])
    return ac.MDP.from_transitions(pd.read_csv(io.StringIO(text), **read_options), 0.9, **options)


@pytest.mark.parametrize("read_options", [RECIPE, {}], ids=["recipe", "pandas defaults"])
@pytest.mark.parametrize(
    ("header", "rows", "options", "expected"),
    [
        ("State,Action,Next state,Reward ($),Probability (0-1)", "s,go,s,-8,1", {}, -80),
        (HEADER_WITH_FLAG, "0.5,a,1.5,1,1,0 / 1.5,a,end,1,2,1", {"start": 0.5}, 2.8),
        (HEADER_WITH_FLAG, "1.0,a,2,1,1,0 / 2.0,a,end,1,2,1", {"start": 1}, 2.8),
        (HEADER, "0.50,a,1.50,1,1 / 1.50,a,1.50,1,2", {"start": 0.5}, 19),
        (HEADER_WITH_FLAG, "s,run,s,1,1,0 / s,sell,,1,25,1 / ,,,,,", {}, 25),
        (HEADER_WITH_FLAG, "s,run,s,1,1,no / s,sell,s,1,25,Yes", {}, 25),
        (f"{HEADER},,", "s,run,s,1,1,, / s,walk,s,1,2,,", {}, 20),
        (f"{HEADER},notes", "s,run,s,1,1, / s,walk,s,1,2,", {}, 20),
        (HEADER, '"(0, 0)",a,"(0, 1)",1,3', {"start": (0, 0), "terminal": (0, 1)}, 3),
        (HEADER, '"(0,0)",a,"(0,1)",1,3', {"start": {(0, 0): 1}, "terminal": [(0, 1)]}, 3),
        (HEADER, "good,idle,good,1,1 / Good,run,good,1,5", {"state_names": ["Good", "good"]}, 12),
        (HEADER, "caf\xe9,x,caf\xe9,1,1 / cafe\u0301,y,caf\xe9,1,5", {}, 50),
        (HEADER, "s,a,s,25%,−4 / s,a,s,3/4,4", {}, 20),
        (HEADER, 's,a,s,"0,5","1,250" / s,a,s,"0,5","0,75"', {}, 10),
    ],
)
def test_a_table_gives_its_optimal_value(header, rows, options, expected, read_options):
    assert pytest.approx(expected) == ac.optimal(load_csv(header, rows, read_options, **options)).J


def test_the_recipe_keeps_labels_that_pandas_would_parse():
    mdp = load_csv(HEADER, "NA,None,NA,1,2 / NA,treat,NA,1,1")
    assert (mdp.state_names, mdp.action_names) == (("NA",), ("None", "treat"))
    assert pytest.approx(20) == ac.optimal(mdp).J
    mdp = load_csv(HEADER, "1.1,a,1.10,1,1 / 1.10,a,1.10,1,2", state_names=["1.1", "1.10"])
    assert ac.optimal(mdp).v == pytest.approx([19, 20])


@pytest.mark.parametrize("separator", [";", "\t"])
def test_the_recipe_reads_a_european_spreadsheet(separator):
    text = "\ufeffState;Action;Next state;Probability;Reward\r\ns;a;s;0,5;1,25\r\n;;;;\r\ns;a;s;0,5;2\r\n"
    table = pd.read_csv(io.BytesIO(text.replace(";", separator).encode()), **RECIPE)
    assert pytest.approx(16.25) == ac.optimal(ac.MDP.from_transitions(table, 0.9)).J


def test_numeric_text_is_sorted_by_value():
    mdp = load_csv(HEADER, "10,a,0.50,1,0 / 0.50,a,2.0,1,0 / 2,a,0.75,1,0 / 0.75,a,10,1,0")
    assert mdp.state_names == ("0.50", "0.75", "2", "10")


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("state,action,next_state,probability,cost", "s,cheap,s,1,1 / s,dear,s,1,5", "negate a cost"),
        *(
            (f"{HEADER},{name}", "s,go,s,1,1,1", f"['{name}']")
            for name in ("is_start", "truncated", "allowed")
        ),
        ("state,action,next_state,probability,is_terminal", "s,go,s,1,1", "no column for reward"),
        ("state,action,next_state,probability,reward (negated)", "s,go,s,1,1", "['reward (negated)']"),
        ("state,action,next-state,probability,-reward", "s,go,s,1,1", "unknown headings ['-reward']"),
        ("state,move,next_state,probability,reward", "s,go,s,1,1", "['move']"),
        (f"{HEADER},r", "s,go,s,1,1,2", "name the column reward"),
        (f"My model,,,,\n{HEADER}", "s,go,s,1,1", "pass skiprows"),
        (HEADER, "good,idle,good,1,1 / Good,run,good,1,5", "state labels 'good' and 'Good' are ambiguous"),
        (HEADER, "s,Run,s,1,1 / s,run,s,1,5", "action labels 'Run' and 'run' are ambiguous"),
        (HEADER, "a b,x,a b,1,1 / a\xa0 b,y,a b,1,5", "are ambiguous"),
        (HEADER, "5E-01,a,0.5,1,1 / 0.5,a,0.5,1,2", "0.5 and '5E-01' are ambiguous"),
        (HEADER, "1.1,a,1.10,1,1 / 1.10,a,1.10,1,2", "1.1 and '1.10' are ambiguous"),
        (HEADER, "007,a,7,1,1 / 7,a,7,1,2", "7 and '007' are ambiguous"),
        (HEADER, "s,run,s,1,1, / s,walk,s,1,2,", "pass index_col=False"),
        (HEADER, ",,,, / s,run,s,1,1 / s,sell,,1,25", "Row 2, ('s', 'sell', '', '1', '25'), lacks"),
        (HEADER, "s,run,s,1,1 / ,walk,s,1,2", "Row 1, ('', 'walk'"),
        (HEADER, "s,walk,s,1,1 / s,run,s,1,", "has a reward that is not a number"),
        (HEADER, 's,run,s,1,"1,250"', "Write it with a decimal point"),
        (HEADER, 's,a,s,"0,5",1.250 / s,a,s,"0,5",1', "Write it with a decimal comma"),
        (HEADER_WITH_FLAG, "s,run,s,1,1, / s,sell,,1,25,1", "has a terminated flag that is not"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(header, rows, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_csv(header, rows)


def test_a_label_that_pandas_read_as_missing_is_refused():
    with pytest.raises(ValueError, match="keep_default_na=False"):
        load_csv(HEADER, "s,None,s,1,2 / s,treat,s,1,1", {})
