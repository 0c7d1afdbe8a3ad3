"""``MeanField`` under ``Episodes``, and with rules that read the episode flags or ``x.gamma_t``."""

import numpy as np
import pytest
from random_models import build_random_mdp, build_random_policy

import acbook as ac
from acbook.rules import differential, td, td_error

MDP = build_random_mdp(2, 4, 2, 0.8, terminal=1)
POLICY, THETA = build_random_policy(2, MDP, 2)
PHI = np.random.default_rng(0).normal(size=(4, 2))
EPISODES = [ac.Episodes(3), ac.Episodes(4, False, False), ac.Episodes(1, True, False), ac.Episodes()]


def read_episode_fields(p, x, alpha, beta):
    x.reward = x.reward + 2.0 * x.terminated - 3.0 * x.truncated
    td(p, x, alpha, beta)


def read_episode_fields_with_gain(p, x, alpha, beta):
    x.reward = x.reward + 2.0 * x.terminated - 3.0 * x.truncated
    differential(p, x, alpha, beta)


def read_discount(p, x, alpha, beta):
    p.theta += alpha * np.sqrt(x.gamma_t) * td_error(p, x) * x.psi
    td(p, x, 0, beta * (1 + x.gamma_t))


CASES = [
    *(
        {"sampling": episodes, "critic": PHI, "actor_trace": 0.7, "critic_trace": 0.4}
        for episodes in EPISODES
    ),
    *({"sampling": episodes, "critic": ac.Sarsa(), "critic_trace": 0.6} for episodes in EPISODES[:2]),
    {"sampling": EPISODES[0], "critic": ac.Compatible("td"), "critic_trace": 0.6},
    {"sampling": "restart", "critic": ac.Compatible()},
    {"sampling": "unbroken", "critic": ac.Sarsa(np.stack([PHI, PHI**2], axis=1)), "critic_trace": 0.6},
    *({"sampling": s, "rule": read_episode_fields} for s in [*EPISODES, "restart", [0.5, 0.3, 0.2, 0]]),
    {
        "objective": "average",
        "rule": read_episode_fields_with_gain,
    },
    {"sampling": EPISODES[0], "rule": read_discount, "state_weights": [1, 2, 0.5, 1]},
]


@pytest.mark.parametrize("choices", CASES)
def test_field_matches_the_sampler_and_its_jacobian_matches_differences(choices):
    field = ac.MeanField(MDP, POLICY, **choices)
    size = len(field.fixed_point(THETA))
    point = np.append(THETA, np.cos(np.arange(size)))

    def compute_field(x):
        return np.concatenate([field.actor(x[..., :2], x[..., 2:]), field.critic(x[..., :2], x[..., 2:])], -1)

    arguments = {"w": point[2:], "steps": 120, "burn_in": 24, "runs": 600, "backend": "numpy"}
    samples = np.hstack(ac.sample_updates(MDP, POLICY, THETA, **arguments, **choices))
    errors = samples.mean(axis=0) - compute_field(point)[: samples.shape[1]]
    assert np.all(abs(errors) <= 5 * samples.std(axis=0) / np.sqrt(600) + 1e-12)

    increments = 1e-5 * np.eye(len(point))
    differences = (compute_field(point + increments) - compute_field(point - increments)).T / 2e-5
    np.testing.assert_allclose(field.jacobian(THETA, point[2:]), differences, atol=1e-8)


@pytest.mark.parametrize("episodes", EPISODES)
def test_td_rule_matches_the_closed_form(episodes):
    actual, expected = (ac.MeanField(MDP, POLICY, PHI, sampling=episodes, rule=rule) for rule in (td, None))
    for name in ("actor", "fixed_point", "jacobian", "slow_jacobian"):
        np.testing.assert_allclose(getattr(actual, name)(THETA), getattr(expected, name)(THETA), atol=1e-12)


def test_gae_on_stay_or_go_with_a_time_limit():
    choices = {"actor_trace": 0.9, "sampling": ac.Episodes(5, discounted=False)}
    field = ac.MeanField(*ac.examples.stay_or_go(), [[2], [1]], **choices)
    assert field.actor(0, [3]) == pytest.approx(0.022364, abs=5e-7)


@pytest.mark.parametrize("rule", [None, td])
def test_truncation_treated_as_termination_lowers_the_value(rule):
    mdp = ac.MDP([[[1]]], [[1]], 0.9)
    field = ac.MeanField(mdp, ac.Softmax.tabular(mdp), sampling=ac.Episodes(5, bootstrap=False), rule=rule)
    assert field.fixed_point(0) == pytest.approx(25 / 7)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"sampling": ac.Episodes(3), "rule": td}, "time within the episode"),
        ({"rule": read_episode_fields}, "x.truncated"),
        ({"sampling": ac.Episodes(), "rule": read_discount}, "length=None"),
    ],
)
def test_unsupported_noise_is_refused(choices, message):
    with pytest.raises(ValueError, match=message):
        ac.MeanField(MDP, POLICY, **choices).long_run_covariance(THETA)
