"""``check`` and ``check_example``."""

import numpy as np
import pytest

from acbook.notebook import check, check_example, checks

RUNS = np.tile([-1.0, 1.0], 13)  # mean 0 and standard error 0.2
FAILING_ARGUMENTS = [(np.arange(99.0), np.ones(99)), ([True, False],), (np.ones(4), np.ones(3)), (np.nan, 1)]


@pytest.fixture
def live_kernel(monkeypatch):
    monkeypatch.setattr(checks, "is_live_kernel", lambda: True)


@pytest.mark.parametrize(
    ("arguments", "options", "line"),
    [
        ((0.1 + 0.2, 0.3), {}, ": 0.3 (exact)"),
        (([0, 0, -np.inf], [-0.0, -1e-17, -np.inf]), {}, ": [0, 0, -inf] (exact)"),
        (([0.53125] * 2, [0.53125 - 1e-14, 0.53125 + 1e-14]), {}, ": [0.5312, 0.5312] (exact)"),
        ((np.ones(9), np.ones(9)), {}, ": all 9 values (exact)"),
        ((np.arange(3) < 3,), {}, ""),
        ((RUNS, 0.99), {"rejects": {"bias": 1.01}}, ": 0.99 (within 5 standard errors; rules out bias)"),
        ((1.05, 1), {"remainder": {"β²": 0.06}}, ": 1 (within β²)"),
    ],
)
def test_check_prints_one_stable_line(capsys, arguments, options, line):
    check("claim", *arguments, **options)
    assert capsys.readouterr().out == f"✓ claim{line}\n"


@pytest.mark.parametrize(
    ("arguments", "options", "error"),
    [
        ((1 + 1e-6, 1), {}, AssertionError),
        ((np.nan, np.nan), {}, AssertionError),
        ((1e300, np.inf), {}, AssertionError),
        (([True, False],), {}, AssertionError),
        ((RUNS, 1.01), {"rejects": {"bias": 9}}, AssertionError),
        ((RUNS, 0), {"rejects": {"too close to tell": 0.99}}, AssertionError),
        ((RUNS, 0), {"rejects": {"hidden by the remainder": 1.5}, "remainder": {"β": 1}}, AssertionError),
        ((np.append(RUNS, np.nan), 0), {"rejects": {"bias": 9}}, AssertionError),
        ((1.07, 1), {"remainder": {"β²": 0.06}}, AssertionError),
        ((np.nan,), {}, TypeError),
        ((0.5,), {}, TypeError),
        ((RUNS, 0), {"rejects": {}}, TypeError),
        (([], []), {}, ValueError),
        ((np.ones((2, 2)), np.ones(2)), {}, ValueError),
        ((RUNS[:4], 0), {"rejects": {"bias": 9}}, ValueError),
        ((RUNS, 0), {"rejects": {"bias": np.nan}}, ValueError),
        ((5, 1), {"remainder": {"anything": np.inf}}, ValueError),
    ],
)
def test_check_raises_on_a_mismatch_or_invalid_arguments(arguments, options, error):
    with pytest.raises(error):
        check("claim", *arguments, **options)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((2.00001, 2), {}, "mismatch: got 2.00001, expected 2, tolerance 2.01e-08 (rounding)."),
        ((1e-9, [0]), {}, "mismatch: got 1e-09, expected 0, tolerance 1e-10 (rounding)."),
        ((1.5, 1), {"remainder": {"β²": 0.25}}, "mismatch: got 1.5, expected 1, tolerance 0.25 (β²)."),
        (([[True, True], [False, False]],), {}, "false in 2 of 4 entries, first at index [1, 0]."),
    ],
)
def test_failure_message_states_the_tolerance_and_the_index(arguments, options, message):
    with pytest.raises(AssertionError) as error:
        check("claim", *arguments, **options)
    assert str(error.value) == f"claim: {message}"


def test_sampled_failure_names_the_entry_and_the_alternative_that_fits():
    bias = 3.0 * (np.arange(68) == 30)
    with pytest.raises(AssertionError) as error:
        check("claim", RUNS[:, None] + bias, 0, rejects={"one": 1.5, "biased": bias})
    assert str(error.value) == (
        "claim: mismatch in 1 of 68 entries, first at index [30]: got 3, expected 0, "
        "tolerance 1 (5 standard errors). The value agrees with rejects['biased']."
    )


@pytest.mark.parametrize("arguments", FAILING_ARGUMENTS)
def test_failed_example_raises_in_a_script(arguments):
    with pytest.raises((AssertionError, ValueError)):
        check_example("claim", *arguments)


@pytest.mark.parametrize("arguments", FAILING_ARGUMENTS)
def test_live_kernel_prints_a_failed_example_and_raises_on_a_failed_check(live_kernel, capsys, arguments):
    check_example("claim", *arguments)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("≠ claim: ")
    with pytest.raises((AssertionError, ValueError)):
        check("claim", *arguments)


def test_live_kernel_reports_an_alternative_that_cannot_be_rejected(live_kernel, capsys):
    check("claim", RUNS, 0, rejects={"far": 2, "near": 0.5})
    assert "rules out far; with these numbers, too close to rule out near" in capsys.readouterr().out
