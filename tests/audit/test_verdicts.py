"""The audit names injected faults, passes correct agents, and accuses no undertrained or noisy agent."""

from itertools import combinations, count

import numpy as np
import pytest
from audit_agents import FAULT_CODES, Network, build_trainer

import acbook as ac

NETWORK = {"model_class": Network, "updates": 400, "learning_rate": 0.02, "anneals": True}
CRITIC_PROBES = ["returns", "termination", "truncation", "autoreset", "gae_mask"]
#: (gae_lambda, batch_length, updates). A batch of 11 steps stays in phase with the cycle of the mask probe.
SETTINGS = [(0.0, 1, 1200), (0.1, 2, 600), (0.5, 11, 120), (1.0, 64, 60)]


@pytest.mark.parametrize(("gae_lambda", "batch_length", "updates"), SETTINGS)
@pytest.mark.parametrize("is_lambda_given", [False, True])
def test_correct_table_passes(gae_lambda, batch_length, updates, is_lambda_given):
    train = build_trainer(gae_lambda=gae_lambda, batch_length=batch_length, updates=updates)
    assert ac.audit_agent(train, gae_lambda=gae_lambda if is_lambda_given else None)


def test_correct_network_passes():
    assert ac.audit_agent(build_trainer(**NETWORK))


@pytest.mark.parametrize(("gae_lambda", "batch_length", "updates"), SETTINGS[1:])
@pytest.mark.parametrize("fault", FAULT_CODES)
def test_single_fault_in_table_is_named(fault, gae_lambda, batch_length, updates):
    train = build_trainer(fault, gae_lambda=gae_lambda, batch_length=batch_length, updates=updates)
    assert ac.audit_agent(train).faults == [FAULT_CODES[fault]]


@pytest.mark.parametrize("fault", FAULT_CODES)
def test_single_fault_in_network_is_named(fault):
    assert ac.audit_agent(build_trainer(fault, **NETWORK)).faults == [FAULT_CODES[fault]]


INDEPENDENT_FAULTS = [
    "policy_gradient_sign",
    "squared_discount",
    "terminal_value",
    "truncation_as_termination",
    "autoreset_step",
    "missing_trace_mask",
]


@pytest.mark.parametrize("faults", list(combinations(INDEPENDENT_FAULTS, 2)), ids="+".join)
def test_both_faults_of_a_pair_are_named(faults):
    assert set(ac.audit_agent(build_trainer(*faults)).faults) == {FAULT_CODES[fault] for fault in faults}


@pytest.mark.parametrize("batch_length", [2, 5, 11, 16])
@pytest.mark.parametrize("fault", ["terminal_value", "terminal_reset_value"])
def test_bootstrapping_at_termination_is_not_attributed_to_the_mask(fault, batch_length):
    train = build_trainer(fault, "autoreset_step", batch_length=batch_length, updates=1500 // batch_length)
    assert ac.audit_agent(train, probes="gae_mask").faults == []


def test_fault_hidden_by_another_is_inconclusive():
    # At a discount of 0.99, the final observation and the next initial one have almost the same value.
    report = ac.audit_agent(build_trainer("default_discount", "bootstrap_from_reset"))
    assert (report.faults, report.inconclusive) == (["wrong_discount"], ["truncation"])


@pytest.mark.parametrize("gae_lambda", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("learning_rate", [0.3, 1.0])
@pytest.mark.parametrize("updates", [1, 2, 3, 4, 6, 10])
def test_few_backups_are_never_accused(gae_lambda, learning_rate, updates):
    options = {"batch_length": 120, "initial_scale": 0, "learning_rate": learning_rate}
    report = ac.audit_agent(build_trainer(gae_lambda=gae_lambda, updates=updates, **options))
    assert report.faults == []
    if updates == 1 or learning_rate < 1:
        assert report.verdict == "inconclusive"


@pytest.mark.parametrize("fault", sorted(set(FAULT_CODES) - {"policy_gradient_sign"}))
@pytest.mark.parametrize("updates", [1, 2, 4])
def test_undertrained_faulty_critic_is_never_passed(fault, updates):
    options = {"batch_length": 120, "initial_scale": 0, "learning_rate": 1.0}
    report = ac.audit_agent(build_trainer(fault, updates=updates, **options), probes=CRITIC_PROBES)
    assert not report
    assert set(report.faults) <= {FAULT_CODES[fault]}


@pytest.mark.parametrize("seed", range(5))
def test_noisy_critic_is_inconclusive(seed):
    rng = np.random.default_rng(seed)
    train = build_trainer(transform_reward=lambda reward: reward + 2 * rng.normal(), seed=seed)
    assert ac.audit_agent(train).verdict == "inconclusive"


def test_untrained_random_agent_is_inconclusive():
    seeds = count()

    def train(make_env, gamma):
        return build_trainer(updates=1, learning_rate=0, initial_scale=2, seed=next(seeds))(make_env, gamma)

    assert [ac.audit_agent(train).verdict for _ in range(10)] == ["inconclusive"] * 10


def test_diverged_agent_is_inconclusive():
    report = ac.audit_agent(build_trainer(transform_reward=lambda reward: np.nan, updates=5))
    assert report.verdict == "inconclusive"
    assert "Training diverged" in str(report)


@pytest.mark.parametrize(
    "transform", [np.sign, lambda r: r / 2, lambda r: r + 1], ids=["clip", "scale", "add"]
)
def test_transformed_rewards_are_an_unexplained_deviation(transform):
    assert ac.audit_agent(build_trainer(transform_reward=transform)).faults == ["unexplained_deviation"]


def test_gae_lambda_tightens_the_mask_tolerance():
    def train(make_env, gamma):
        predict = build_trainer("missing_trace_mask", gae_lambda=0.08)(make_env, gamma)
        return lambda observation: (predict(observation)[0], predict(observation)[1] + 0.04)

    assert ac.audit_agent(train, probes="gae_mask")  # a bias of 0.075 is within 3 times the TD errors
    assert not ac.audit_agent(train, probes="gae_mask", gae_lambda=0.08)


@pytest.mark.parametrize(
    ("options", "choices"),
    [
        ({}, ["omits_gamma_t"]),
        ({"uses_gamma_t": True}, []),
        ({"normalises_advantages": True}, ["omits_gamma_t", "advantage_normalisation"]),
    ],
)
def test_choices_are_reported_apart(options, choices):
    report = ac.audit_agent(build_trainer(updates=200, initial_scale=0, **options))
    assert (report.verdict, report.choices) == ("passed", choices)
    assert report.results["state_weighting"].is_complete
    assert report.results["reward_scale"].is_complete
