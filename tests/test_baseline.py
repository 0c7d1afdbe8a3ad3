"""Regression baseline: seeded trajectories and exact answers of release 2.0.0.

These values are recorded outputs, so they detect changes; the other tests establish correctness.
Running this file as a script records them again.
"""

from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from sampling_cases import CASES

import acbook as ac

BASELINE_PATH = Path(__file__).with_name("baseline.npz")
STEP_SIZES = {"alpha": ac.Schedule(0.05, 0.3), "beta": ac.Schedule(0.1, 0.2)}
RULE_NAMES = ["entropy_bonus", "tdc", "target_network", "clipped_ratio", "adam"]
EXAMPLE_NAMES = ["gridworld", "baird_star", "forest", "cycling", "stay_or_go", "wrong_way", "invest"]


def compute_trajectories(case_name, backend, **overrides):
    *model, choices = CASES[case_name].build()
    choices |= STEP_SIZES | overrides
    result = ac.simulate(*model, steps=200, runs=3, seed=5, checkpoints=1, backend=backend, **choices)
    return [result.theta, result.w, *result.memory.values()]


def compute_exact_answers(example_name):
    mdp, policy = getattr(ac.examples, example_name)()
    rng = np.random.default_rng(0)
    theta, phi = rng.normal(size=policy.n_params), rng.normal(size=(mdp.n_states, 1))
    model = mdp, policy, theta
    evaluation, regularised = ac.evaluate(*model), ac.evaluate(*model, entropy=0.3)
    mean_field = ac.MeanField(mdp, policy, critic=phi)
    return [
        *(getattr(evaluation, name) for name in ("J", "v", "gradient")),
        regularised.gradient,
        ac.optimal(mdp).v,
        ac.optimal(mdp, entropy=0.3).v,
        ac.state_law(*model),
        ac.td_fixed_point(*model, critic=phi, critic_trace=0.5),
        ac.actor_direction(*model, critic=phi, actor_trace=0.5),
        ac.natural_gradient(*model),
        mean_field.actor(theta),
        mean_field.long_run_covariance(theta),
        ac.MeanField(mdp, policy, critic=phi, rule=ac.rules.tdc).fixed_point(theta),
    ]


TRAJECTORIES = {name: partial(compute_trajectories, name) for name in CASES} | {
    name: partial(compute_trajectories, "ratios", rule=getattr(ac.rules, name), correction=None)
    for name in RULE_NAMES
}


@cache
def load_baseline():
    return dict(np.load(BASELINE_PATH))


def concatenate_flat_arrays(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("name", TRAJECTORIES)
def test_seeded_trajectories_match_baseline(name, backend):
    actual = concatenate_flat_arrays(TRAJECTORIES[name](backend))
    np.testing.assert_allclose(actual, load_baseline()[name], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_exact_answers_match_baseline(name):
    actual = concatenate_flat_arrays(compute_exact_answers(name))
    np.testing.assert_allclose(actual, load_baseline()[name], rtol=1e-7, atol=1e-10)


if __name__ == "__main__":
    results = {name: compute("numpy") for name, compute in TRAJECTORIES.items()}
    results |= {name: compute_exact_answers(name) for name in EXAMPLE_NAMES}
    np.savez_compressed(BASELINE_PATH, **{name: concatenate_flat_arrays(x) for name, x in results.items()})
