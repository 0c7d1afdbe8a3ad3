"""Chapter 11's table of schedules, over many runs where the chapter shows one."""

import numpy as np
import pytest

import acbook as ac
from acbook.notebook import SEED

SLOW, FAST = ac.Schedule(1, 0.75, 10_000), ac.Schedule(10, 1, 10_000)


@pytest.mark.parametrize(
    ("alpha", "beta", "amplitude", "mean_J"),
    [
        (FAST, SLOW, 0, 15.00),
        (SLOW / 4, SLOW, 0, 15.00),
        (SLOW, SLOW, 0.94, 14.28),
        (2 * SLOW, SLOW, 1.64, 12.25),
        (SLOW, FAST, 2.1, 10.00),
    ],
    ids=["ratio to 0", "ratio 1/4", "ratio 1", "ratio 2", "ratio to infinity"],
)
def test_the_ratio_decides_whether_decreasing_steps_converge(alpha, beta, amplitude, mean_J):
    model, late = ac.examples.cycling(), np.linspace(2_500_000, 10**7, 1501)
    settings = {"steps": 10**7, "runs": 16, "checkpoints": late, "box": (-5, 5), "seed": SEED}
    theta = ac.simulate(*model, 0.5, alpha=alpha, beta=beta, **settings).theta
    # A converging run has a predicted standard deviation below 0.02, and peaks at two or three of them.
    assert theta.max(axis=1).mean() == pytest.approx(amplitude, abs=0.08)
    assert theta.min(axis=1).mean() == pytest.approx(-amplitude, abs=0.08)
    # A run that ends part of the way through a cycle biases its mean loss by a few per cent.
    assert 15 - ac.evaluate(*model, theta).J.mean() == pytest.approx(15 - mean_J, rel=0.08, abs=0.01)
