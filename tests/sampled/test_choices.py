"""For each choice of ``simulate``, the mean update is the mean field and the backends agree."""

import json
from pathlib import Path

import numpy as np
import pytest
from sampling_cases import CASES, compute_mean_fields

import acbook as ac

STEPS = {"alpha": ac.Schedule(0.05, 0.3), "beta": ac.Schedule(0.1, 0.2)}
every_case = pytest.mark.parametrize("name", CASES)


@every_case
def test_mean_update_is_the_mean_field(name):
    mdp, policy, theta, choices = CASES[name].build()
    sampled = ac.sample_updates(
        mdp, policy, theta, steps=6000, burn_in=120, runs=200, backend="numba", **choices
    )
    for samples, exact in zip(sampled, compute_mean_fields(mdp, policy, theta, choices), strict=True):
        error_bar = 5 * samples.std(axis=0, ddof=1) / np.sqrt(len(samples)) + 1e-9
        assert np.all(abs(samples.mean(axis=0) - exact) <= error_bar)
        if np.any(exact):  # narrow enough to reject a missing factor gamma
            assert np.any(abs(samples.mean(axis=0) - 0.7 * exact) > error_bar)


@every_case
@pytest.mark.backend_agreement
@pytest.mark.parametrize("runs", [1, 75])
def test_llvm_trajectories_match_numpy(name, runs):
    mdp, policy, theta, choices = CASES[name].build()
    choices |= STEPS | {"steps": 120, "checkpoints": 3, "box": (theta - 0.1, theta + 0.2)}
    expected = ac.simulate(mdp, policy, theta, runs=75, backend="numpy", **choices)
    out = ac.simulate(mdp, policy, theta, runs=runs, backend="numba", **choices)
    np.testing.assert_allclose(out.theta, expected.theta[:runs], atol=1e-11)
    np.testing.assert_allclose(out.w, expected.w[:runs], atol=1e-11)


@every_case
def test_seeded_trajectory_matches_first_release(name):
    *model, choices = CASES[name].build()
    out = ac.simulate(*model, steps=60, runs=2, **STEPS, **choices)
    norms = json.loads(Path(__file__).with_name("seeded_trajectories.json").read_text())[name]
    np.testing.assert_allclose([np.linalg.norm(x[:, -1]) for x in (out.theta, out.w)], norms, rtol=1e-11)


@every_case
def test_resumed_simulation_equals_uninterrupted(name):
    mdp, policy, theta, choices = CASES[name].build()
    choices |= STEPS | {"runs": 3, "backend": "numpy"}
    uninterrupted = ac.simulate(mdp, policy, theta, steps=50, **choices)
    first = ac.simulate(mdp, policy, theta, steps=19, checkpoints=1, **choices)
    for _ in range(2):  # resuming must leave the first result as it was
        resumed = first.resume(31, checkpoints=[25, 40])
        assert resumed.t.tolist() == [25, 40, 50]
        np.testing.assert_array_equal(resumed.theta, uninterrupted.theta[:, resumed.t])
        np.testing.assert_array_equal(resumed.w, uninterrupted.w[:, resumed.t])
