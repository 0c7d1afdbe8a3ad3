"""A diverged run scores as NaN, and the other runs of its batch score as they would alone."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import acbook as ac

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MODEL = ac.examples.stay_or_go()
FIELDS = "mean", "bias", "variance", "covariance", "conditional_mean", "conditional_variance", "episode_mean"
OF_THETA = {
    function.__name__: function
    for function in (
        *(ac.state_law, ac.update_weights, ac.td_eigenvalues, ac.best_fit, ac.fisher_matrix),
        *(ac.compatible_critic, ac.natural_gradient, ac.optimal_baseline, ac.sarsa_fixed_point),
    )
} | {
    "occupancy_ratios": partial(ac.occupancy_ratios, behaviour=np.full((2, 2), 0.5)),
    "td_system": lambda *problem: ac.td_system(*problem)[0],
    "sarsa_system": lambda *problem: ac.sarsa_system(*problem)[1],
}
OF_THETA_AND_W = {
    function.__name__: function
    for function in (
        ac.value_error,
        ac.actor_direction,
        ac.bellman_residual,
        ac.bias_from_error,
        ac.td_fixed_point,
    )
} | {
    name: lambda *problem, w, name=name: getattr(ac.estimator(*problem, "baseline", w=w), name)
    for name in FIELDS
}


@pytest.mark.parametrize("diverged", [np.nan, -np.inf, 1e200])
@pytest.mark.parametrize("function", OF_THETA.values(), ids=OF_THETA)
def test_a_diverged_theta_gives_nan(function, diverged):
    result = function(*MODEL, [[diverged], [0.3], [-1]])
    assert np.isnan(result[0]).all()
    assert_allclose(result[1:], function(*MODEL, [[0.3], [-1]]))


@pytest.mark.parametrize("function", OF_THETA_AND_W.values(), ids=OF_THETA_AND_W)
def test_diverged_theta_and_w_broadcast(function):
    result = function(*MODEL, [[[0.3]], [[np.nan]]], w=[[1e200, 0], [1, 2], [np.inf, np.nan]])
    assert_allclose(result[0, 1], function(*MODEL, 0.3, w=[1, 2]))
    assert np.isnan(result[1]).all() and np.isnan(result[0, ::2]).all()


def test_bias_from_residual_takes_diverged_weights():
    result = ac.bias_from_residual(*MODEL, 0, None, [[np.nan, 0], [1, 2]])
    assert_allclose(result, [[np.nan], ac.bias_from_error(*MODEL, 0, w=[1, 2])])


@pytest.mark.parametrize("objective", ["discounted", "average"])
def test_a_sweep_with_one_unstable_step_size_is_scored(objective):
    size = {"steps": 2000, "runs": 3, "checkpoints": 1, "backend": "numpy"}
    out = ac.simulate(*MODEL, 0, alpha=0.01, beta=[0.1, 30], objective=objective, **size)
    assert out.diverged.tolist() == [[False] * 3, [True] * 3]
    error = ac.value_error(*MODEL, out.theta, w=out.w, objective=objective, gain=out.gain)
    assert_allclose(error[0], ac.value_error(*MODEL, out.theta[0], w=out.w[0], objective=objective))
    assert np.isnan(error[1]).all()
    assert np.isnan(ac.value_error(*MODEL, out.theta[1], w=out.w[1], objective=objective)).all()
