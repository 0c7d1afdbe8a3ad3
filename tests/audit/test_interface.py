"""The audit's environments, its validation of input, and its report."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from audit_agents import build_trainer

import acbook as ac
from acbook.audit import make_probe_env
from acbook.audit.explanations import EXPLANATIONS
from acbook.audit.probes import PROBES

ROOT = Path(__file__).resolve().parents[2]


def build_constant_trainer(prediction):
    def train(make_env, gamma):
        env = make_env()
        env.reset()
        env.step(0)
        return lambda observation: prediction

    return train


def test_expected_values_match_exact_evaluation():
    rows = [("x", 0, "y", 1, 0), ("y", 0, "z", 1, 0), ("z", 0, "end", 1, 3), ("c1", 0, "c2", 1, 2)]
    rows += [("c2", 0, "c3", 1, -2), ("c3", 0, "c4", 1, 2), ("c4", 0, "end", 1, 2)]
    mdp = ac.MDP.from_transitions(rows, gamma=0.5, terminal=["end"])
    values = dict(zip(mdp.state_names, ac.evaluate_table(mdp, np.ones((mdp.n_states, 1))).v, strict=True))
    del values["end"]
    assert ac.audit_agent(build_trainer(), probes="truncation").results[
        "truncation"
    ].expected == pytest.approx(values)


@pytest.mark.parametrize("name", PROBES)
def test_probe_env_visits_every_observation_despite_repeated_seeded_resets(name):
    env, indices = make_probe_env(name), set()
    for _ in range(6):
        env.reset(seed=0)
        observations, is_done = [env.reset(seed=0)[0]], False
        while not is_done:
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            observations.append(observation)
            is_done = terminated or truncated
        assert all(env.observation_space.contains(row) and row.sum() == 1 for row in observations)
        indices.update(np.argmax(observations, axis=1))
    assert indices == set(range(len(env.observation_names)))


def test_probe_env_rejects_invalid_steps():
    env = make_probe_env("truncation")
    env.reset()
    with pytest.raises(ValueError, match="action must be 0 or 1; got 2"):
        env.step(2)
    assert env.step(0)[2:4] == (False, True)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_only_the_chosen_probes_are_reported():
    report = ac.audit_agent(
        build_trainer("truncation_as_termination"), probes=["termination", "reward_scale"]
    )
    assert list(report.results) == ["policy_gradient", "termination", "reward_scale"]
    assert report.verdict == "passed"


def test_long_audit_shows_progress_in_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("acbook.sampled.progress.DELAY_SECONDS", 0)
    monkeypatch.setattr("acbook.sampled.progress.REFRESH_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    ac.audit_agent(build_trainer(), probes=["returns", "termination"])
    assert "audit_agent:  50%" in capsys.readouterr().err


def test_user_exception_names_the_probe():
    def train(make_env, gamma):
        if "hidden" in make_env().observation_names:
            raise KeyError("final_info")
        return build_trainer()(make_env, gamma)

    with pytest.raises(KeyError, match="on the probe 'gae_mask'"):
        ac.audit_agent(train)


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (None, {}, "train must be a function"),
        (lambda make_env, gamma: None, {}, "train must return a function"),
        (lambda make_env, gamma: lambda observation: ([0.5, 0.5], 0), {}, "took no step"),
        (build_constant_trainer(0.0), {}, r"must return \(probabilities, value\)"),
        (build_constant_trainer((0.0, [0.5, 0.5])), {}, "2 probabilities and 1 value"),
        (build_constant_trainer(([2.0, -1.0], 0.0)), {}, "not logits"),
        (build_trainer(), {"gae_lambda": 95}, "gae_lambda"),
        (build_trainer(), {"probes": ["truncate"]}, "'truncation'.*got 'truncate'"),
        (build_trainer(), {"probes": []}, "at least one"),
    ],
)
def test_invalid_input_is_named(train, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ac.audit_agent(train, **options)


def test_predictions_may_have_a_batch_axis():
    report = ac.audit_agent(build_constant_trainer((np.float32([[0.25, 0.75]]), np.float32([[2]]))))
    assert report.results["policy_gradient"].observed == {"s1": 0.25, "s2": 0.75, "s3": 0.75, "s4": 0.25}
    assert set(report.results["returns"].observed.values()) == {2}


def test_report_shows_each_cause_once_with_values_and_chapter():
    report = ac.audit_agent(build_trainer("truncation_as_termination", "missing_trace_mask"))
    for text in " ".join(str(report).split()), report._repr_html_():
        assert text.count("Fault: ") == 2
        assert re.search(r"V\(x\): expected 0.75, observed -?0.00.*\[Chapter 4\]", text)
    assert report._repr_html_().count("<img") == 6
    titles = [ax.get_title() for ax in report.figure().axes]
    assert [title for title in titles if "passed" not in title] == ["truncation: failed", "gae_mask: failed"]


def test_every_code_is_documented_and_cites_an_existing_chapter():
    manual = (ROOT / "docs/audit.md").read_text("utf8")
    for code in {code for probe in PROBES.values() for code in probe.codes} | {"unexplained_deviation"}:
        assert f"`{code}`" in manual
        assert list(ROOT.glob(f"book/{EXPLANATIONS[code][1]:02}-*.ipynb"))


def test_manual_example_prints_the_documented_report(capsys):
    manual = (ROOT / "docs/audit.md").read_text("utf8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", manual, re.DOTALL)[1]
