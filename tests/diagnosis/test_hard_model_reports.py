"""Reports on ill-conditioned models, and their invariance under state order, units and reward scale."""

import re

import gymnasium
import numpy as np
import pytest
from hard_models import (
    add_unreachable_state,
    build_adverse_drift,
    build_birth_death_mdp,
    build_corridor,
    build_start_at_zero,
    build_stay_or_go,
    permute_states,
    transform_rewards,
)
from oracle import assert_six_digits
from pytest import approx
from scipy.special import logit
from theory_oracle import CHAINS, build_features, build_polynomial_policy, solve_actor_critic

import acbook as ac

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:The reward .* is never paid")

NUMBER = r"(?<![\w'])-?\d+(?:[,.]\d+)*(?:e[-+]\d+)?"
USUALLY_MISSING = {"stable_off_policy", "off_policy_cosine", "critical_ratio"}


@pytest.fixture(autouse=True)
def limit_ode_budget(monkeypatch):
    monkeypatch.setattr(ac.limits, "MAX_DIAGNOSIS_EVALUATIONS", 100)


def diagnose_uniform_policy(mdp, **options):
    return ac.diagnose(mdp, ac.Softmax.tabular(mdp), np.zeros(mdp.R.size), **options)


def name_states(mdp, names):
    return ac.MDP(mdp.transitions, mdp.R, mdp.gamma, mdp.start, mdp.is_terminal, [f"s{s}" for s in names])


@pytest.mark.parametrize("change", ["numbering", "unreachable", "units", "tiny", "huge", "shift"])
@pytest.mark.parametrize("name", ["steep queue", "short wells", "sparse reward", "rare rewards", "random"])
def test_line_texts_are_invariant(name, change, monkeypatch):
    monkeypatch.setattr(ac.limits, "MAX_DIAGNOSIS_EVALUATIONS", 99)  # the reduced ODE is tested separately
    mdp = CHAINS[name]()
    if change == "shift" and mdp.is_terminal.any():
        mdp = build_birth_death_mdp([0.1, 0.9], mdp.R, 0.9, start=build_start_at_zero(40))
    S, (policy, theta) = mdp.n_states, build_polynomial_policy(mdp)
    phi, order = build_features("powers", S)[:, -3:], np.arange(S)

    def get_line_texts(mdp, phi):
        b = np.full(mdp.R.shape, 1 / mdp.n_actions)
        report = ac.diagnose(
            name_states(mdp, [*order[:S], *"x"][: len(order)]),
            ac.Softmax(policy.features[order]),
            theta,
            phi[order],
            b,
        )
        assert set(report.reasons) == {"critical_ratio", "destination"}
        return {line.title: line.text for line in report.lines if line.title != "Reduced ODE"}

    before = get_line_texts(mdp, phi)
    if change == "numbering":
        mdp = permute_states(mdp, order := np.random.default_rng(0).permutation(S))
    elif change == "unreachable":
        mdp, order = add_unreachable_state(mdp), np.append(order, 1)
    elif change == "units":
        phi = phi * [1e-9, 1e9, 1e-3]
    else:
        mdp = transform_rewards(mdp, {"tiny": 1e-40, "huge": 1e40}.get(change, 1), 1e3 * (change == "shift"))
    in_reward_units = ["Objective", "Optimum", "Critic error", "Monte Carlo variance", "TD variance"]
    in_reward_units += ["Transfer error"]
    varying = {"numbering": [], "unreachable": [], "units": ["On-policy stability", "Off-policy stability"]}
    for title, text in get_line_texts(mdp, phi).items():
        if title in varying.get(change, in_reward_units):
            assert re.sub(NUMBER, "#", text) == re.sub(NUMBER, "#", before[title])
        else:
            assert text == before[title]


@pytest.mark.parametrize("critic", ["table", "groups"])
@pytest.mark.parametrize("name", CHAINS)
def test_fields_match_the_oracle(name, critic, monkeypatch):
    monkeypatch.setattr(ac.limits, "MAX_DIAGNOSIS_EVALUATIONS", 99)
    mdp = CHAINS[name]()
    (policy, theta), phi = build_polynomial_policy(mdp), build_features(critic, mdp.n_states)
    report, expected = ac.diagnose(mdp, policy, theta, phi), solve_actor_critic(mdp, policy, theta, phi)
    assert_six_digits(report.J, expected.true @ mdp.start)
    assert_six_digits(report.actor_direction, expected.step)
    assert_six_digits(report.td_variance, expected.variance)
    assert_six_digits(report.critic_error, expected.error, expected.error + 1e-9 * abs(expected.true).max())
    actions = ac.optimal(mdp).actions
    best, pairs = (
        ac.evaluate_table(mdp, np.eye(mdp.n_actions)[actions]).occupancy,
        (np.arange(mdp.n_states), actions),
    )
    assert_six_digits(
        report.transfer_error,
        best @ (expected.advantage - expected.compatible)[pairs],
        best @ abs(expected.advantage[pairs]),
    )


@pytest.mark.parametrize("reward", [-1e7, -1e12, 1e12])
@pytest.mark.parametrize("gamma", [0.9, None])
def test_unreachable_state_leaves_the_report_unchanged(reward, gamma):
    small, policy = build_stay_or_go(gamma), ac.examples.stay_or_go().policy
    large = (
        add_unreachable_state(small, reward, stay=1),
        ac.Softmax(policy.features[[0, 1, 0]] * [[[1]], [[1]], [[1e6]]]),
    )
    assert ac.diagnose(*large, 0, [[2], [1], [9]]).lines == ac.diagnose(small, policy, 0, [[2], [1]]).lines


def test_frozen_lake_tiny_gradient_is_not_an_equilibrium():
    mdp = ac.MDP.from_gymnasium(gymnasium.make("FrozenLake8x8-v1"), 0.7)
    policy = ac.Softmax.grouped(mdp, np.zeros(mdp.n_states))
    report = ac.diagnose(mdp, policy, np.zeros(4))
    log_gradient = report.true_direction * ac.evaluate(mdp, policy, np.zeros(4)).horizon / report.J
    assert log_gradient == approx([-1.2, 1.0, 1.3, -1.0], abs=0.06) and set(report.reasons) == USUALLY_MISSING


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e30, 0), (1, 1e9)])
def test_equilibrium_test_is_invariant_under_reward_scale_and_shift(scale, shift):
    mdp, policy = ac.examples.cycling()
    field = ac.MeanField(transform_rewards(mdp, scale, shift), policy)
    assert field.is_equilibrium(0) and not field.is_equilibrium(1e-4)


def test_large_action_independent_reward_does_not_create_an_equilibrium():
    mdp = ac.MDP(np.eye(2)[[[1, 1], [0, 0]]], [[1, 0], [1e10, 1e10]], 0.9)
    assert diagnose_uniform_policy(mdp).cosine == approx(1)
    assert not ac.MeanField(mdp, ac.Softmax.tabular(mdp)).is_equilibrium([0] * 4)


@pytest.mark.parametrize(("mdp", "best"), [(build_adverse_drift(30), -285), (build_corridor(300), 0.9**298)])
def test_corridors_have_complete_reports(mdp, best):
    report = diagnose_uniform_policy(mdp)
    assert (
        report.best_J == approx(best, rel=1e-6, abs=0)
        and report.cosine == approx(1)
        and set(report.reasons) == USUALLY_MISSING
    )


@pytest.mark.parametrize("gamma", [0.9, None])
def test_unreachable_goal_gives_zero_values(gamma):
    lake = gymnasium.make("FrozenLake-v1", desc=["SFH", "FFH", "HHG"])
    report = diagnose_uniform_policy(ac.MDP.from_gymnasium(lake, gamma))
    assert report.J == report.best_J == report.td_variance == report.critic_error == 0
    assert (
        "Every policy is optimal" in report.lines[1].text and "gradient is zero" in report.reasons["cosine"]
    )


def test_two_state_chain_mismatch_coefficients():
    """With a uniform start eta* = (1/2, 3/4), and the uniform policy has eta = (1/2, 5/8)."""
    mdp = ac.MDP(np.eye(3)[[[2, 1], [2, 2], [2, 2]]], [[0, 0], [0, 1], [0, 0]], 0.5, terminal=[2])
    report = diagnose_uniform_policy(mdp)
    assert (report.mismatch**2, report.visit_mismatch, report.transfer_error) == approx((13 / 4, 6 / 5, 0))
    assert report.distribution_mismatch == approx((3 / 5) / (1 / 2))
    report = diagnose_uniform_policy(mdp.replace(start=[3 / 4, 1 / 4, 0]))  # eta* = (3/4, 5/8)
    assert report.distribution_mismatch == approx((5 / 11) / (1 / 4))
    report = diagnose_uniform_policy(mdp.replace(start=[1, 0, 0]))
    assert report.distribution_mismatch == report.mismatch == np.inf
    assert report.visit_mismatch == approx(2)


def test_transfer_error_is_the_whole_gap_at_a_local_maximum():
    mdp = ac.MDP(np.eye(3)[[[1, 0], [2, 0], [1, 2]]], [[0, 0], [0.5, 0], [0, 1]], 0.75)
    report = ac.diagnose(mdp, ac.Softmax(np.tile([[0], [1]], (3, 1, 1))), logit(1 / 3))
    assert approx(82 / 81) == report.J and 4 * report.transfer_error == approx(report.best_J - report.J)
