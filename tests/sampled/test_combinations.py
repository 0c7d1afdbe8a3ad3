"""Random combinations of the choices, with sizes on both sides of the length at which loops are unrolled."""

from itertools import count

import numpy as np
import pytest
from random_models import build_random_mdp, build_random_policy

import acbook as ac
from acbook._compiler.tracing.loops import MAX_UNROLLED_LENGTH

SIZES = [1, 2, MAX_UNROLLED_LENGTH, MAX_UNROLLED_LENGTH + 1, MAX_UNROLLED_LENGTH + 2]


def draw_call_arguments(seed, sizes=SIZES, with_theory=False):
    """A model, a policy, theta and choices that ``simulate`` accepts."""
    for attempt in count():
        rng = np.random.default_rng([seed, attempt])

        def choose_option(*options, rng=rng):
            return options[rng.integers(len(options))]

        S, A, K, m = 4, choose_option(*sizes), choose_option(*sizes), choose_option(*sizes)
        mdp = build_random_mdp(seed, S, A, 0.6, terminal=choose_option(0, 1), unavailable=choose_option(0, 2))
        policy = choose_option(ac.Softmax.tabular(mdp), build_random_policy(seed, mdp, K)[0])
        theta = rng.normal(size=policy.n_params) / 4
        distribution = rng.dirichlet(np.ones(S)) * ~mdp.is_terminal
        samplings = [None, "unbroken", ac.IID(distribution / distribution.sum())]
        critics = [None, rng.normal(size=(S, m))]
        choices = {
            "objective": choose_option("discounted", "discounted", "average"),
            "behaviour": choose_option(
                None, policy.probabilities(theta + rng.normal(size=len(theta)) / 3, mdp)
            ),
            "correction": choose_option(None, "none", "ratios", "emphatic"),
            "state_weights": choose_option(None, rng.uniform(0.2, 2, S)),
            "actor_trace": choose_option(0, 0, 0.6),
            "critic_trace": choose_option(0, 0, 0.4),
        }
        if not with_theory:
            samplings += [
                "bootstrap-after-restart",
                ac.Episodes(3, choose_option(True, False), choose_option(True, False)),
            ]
            critics += [ac.Sarsa(choose_option(None, rng.normal(size=(S, A, m))))] * 2
            critics += [ac.Compatible(choose_option("return", "td"), choose_option(True, False))] * 4
            choices |= {"replay": choose_option(None, 1, 5), "box": choose_option(None, (-1.5, 1.5))}
        choices |= {"sampling": choose_option(*samplings), "critic": choose_option(*critics)}
        try:
            ac.simulate(mdp, policy, theta, alpha=0, beta=0, steps=0, backend="numpy", **choices)
            if with_theory:
                ac.MeanField(mdp, policy, **choices)
        except ValueError:
            continue
        return mdp, policy, theta, choices


@pytest.mark.parametrize("seed", range(40))
def test_random_choices_llvm_trajectory_matches_numpy(seed):
    mdp, policy, theta, choices = draw_call_arguments(seed)
    call = {"alpha": 0.05 * (seed % 5 > 0), "beta": 0.05, "steps": 8, "runs": 2, "checkpoints": 2, **choices}
    expected, actual = (ac.simulate(mdp, policy, theta, backend=b, **call) for b in ("numpy", "numba"))
    np.testing.assert_allclose(actual.theta, expected.theta, atol=1e-12)
    np.testing.assert_allclose(actual.w, expected.w, atol=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_random_choices_sampled_update_matches_mean_field(seed):
    mdp, policy, theta, choices = draw_call_arguments(seed, sizes=[2, 3], with_theory=True)
    m = mdp.n_states if choices["critic"] is None else choices["critic"].shape[1]
    w, average = 3 * np.random.default_rng(seed).normal(size=m), choices["objective"] == "average"
    field, weights = ac.MeanField(mdp, policy, **choices), np.append(w, [0.3] * average)
    exact = np.append(field.actor(theta, weights), field.critic(theta, weights)[:m])
    call = {"w": w, "gain": 0.3 if average else None, "steps": 60, "burn_in": 30, "runs": 1000}
    sampled = np.hstack(ac.sample_updates(mdp, policy, theta, backend="numpy", **call, **choices))
    error = sampled.std(axis=0) / np.sqrt(len(sampled))
    assert (abs(sampled.mean(axis=0) - exact) <= 5 * error + 1e-12).all()
    assert abs(field.critic(theta, field.fixed_point(theta, weights))).max() < 1e-10


@pytest.mark.parametrize("choices", [{}, {"sampling": "unbroken"}, {"objective": "average"}], ids=str)
def test_compatible_td_lambda_expected_update_is_zero_at_its_fixed_point(choices):
    mdp = build_random_mdp(1, 4, 2, 0.8, terminal=1)
    model, choices = (mdp, *build_random_policy(1, mdp, 2)), choices | {"critic_trace": 0.8}
    w = ac.compatible_critic(*model, "td", **choices)
    call = {"critic": ac.Compatible("td"), "w": w, "steps": 200, "burn_in": 50, "runs": 2000}
    steps = ac.sample_updates(*model, backend="numpy", **call, **choices).critic
    assert (abs(steps.mean(axis=0)) <= 5 * steps.std(axis=0) / np.sqrt(len(steps))).all()
