"""A run that is too long for Chapter 4: the restart bug under decreasing step sizes."""

import pytest
from scipy.integrate import odeint
from scipy.special import expit

import acbook as ac


@pytest.mark.parametrize(
    ("sampling", "effective_gamma", "final"),
    [("restart", 0.5, 0.925), ("bootstrap-after-restart", 0.25, 0.08)],
)
def test_bootstrapping_after_a_restart_follows_the_squared_discount(sampling, effective_gamma, final):
    pytest.importorskip("llvmlite")
    alpha, beta, steps = ac.Schedule(0.5, 0.75, 1000), ac.Schedule(1, 0.6, 1000), 3_000_000

    def compute_expected_update(theta, _):
        p = expit(theta)
        return p * (1 - p) * (3 * effective_gamma - 1) / ((1 + 0.5 * p) * (1 + effective_gamma * p))

    predicted = expit(odeint(compute_expected_update, 0, alpha.elapsed([0, steps]))[-1, 0])
    mdp, policy = ac.examples.stay_or_go(gamma=0.5)
    out = ac.simulate(mdp, policy, 0, alpha=alpha, beta=beta, sampling=sampling, steps=steps, runs=8)

    # The ODE omits the critic's initial transient, when it is far from its fixed point.
    assert expit(out.theta[:, -1]).mean() == pytest.approx(predicted, abs=0.01)
    assert predicted == pytest.approx(final, abs=0.01)
