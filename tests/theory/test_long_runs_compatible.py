"""Long runs of the compatible critic on stay_or_go, against the reduced ODE in closed form."""

import numpy as np
import pytest
from scipy.integrate import odeint
from scipy.special import expit

import acbook as ac


@pytest.mark.parametrize(("target", "final"), [("return", 0.968), ("td", 0.017)])
def test_least_squares_finds_the_best_policy_and_td_the_worst(target, final):
    alpha, beta, steps = ac.Schedule(0.5, 0.75, 1000), ac.Schedule(1, 0.6, 1000), 3_000_000

    def compute_reduced_field(theta, _):
        p = expit(theta)
        weight = 1.7 / (1 + 0.9 * p) if target == "return" else -1
        return p * (1 - p) / (1 + 0.9 * p) * weight

    predicted = expit(odeint(compute_reduced_field, 0.0, [0, float(alpha.elapsed(steps))])[-1, 0])
    size = {"alpha": alpha, "beta": beta, "steps": steps, "runs": 16, "checkpoints": 1}
    out = ac.simulate(*ac.examples.stay_or_go(), 0.0, critic=ac.Compatible(target), box=(-6, 6), **size)
    p = expit(out.theta[:, -1, 0])
    assert predicted == pytest.approx(final, abs=0.002)
    assert p.mean() == pytest.approx(predicted, abs=0.001 + 5 * p.std(ddof=1) / np.sqrt(len(p)))
