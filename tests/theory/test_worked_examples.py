"""The closed forms of the book's worked examples."""

import numpy as np
import pytest
from pytest import approx
from scipy import integrate, optimize
from scipy.special import expit, logit

import acbook as ac
from acbook import examples

THETAS = np.linspace(-3, 3, 7)[:, None]
P = expit(THETAS)
ONE_TWO = examples.ONE_TWO_FEATURES


def approx_exact(value):
    return approx(np.asarray(value, dtype=float), rel=1e-9, abs=1e-10)


def test_wrong_way_single_trajectory_update_opposes_both_gradients():
    model = examples.wrong_way()
    field = P * (1 - P) * (P**2 + 8 * P - 11) / ((P + 2) * (P + 6))
    assert ac.actor_direction(*model, THETAS, sampling="unbroken") == approx_exact(field)
    assert ac.actor_direction(*model, 0, sampling="unbroken") == approx_exact([-27 / 260])
    assert ac.actor_direction(*model, 0) == approx_exact([77 / 676])
    assert ac.actor_direction(*model, 0, objective="average") == approx_exact([13 / 100])


@pytest.mark.parametrize("theta", [(0, 0), (1, -0.5)])
def test_wrong_way_single_trajectory_update_has_nonzero_curl(theta):
    p0, p1 = expit(theta)
    L = ac.MeanField(*examples.wrong_way(shared=False), sampling="unbroken").slow_jacobian(theta)
    assert L[1, 0] - L[0, 1] == approx_exact(-4 * p0 * (1 - p0) * p1 * (1 - p1) / ((p1 + 2) ** 2 * (p1 + 6)))


@pytest.mark.parametrize(
    ("phi", "w", "direction", "error"),
    [
        (None, [460 / 29, 530 / 29], 170 / 841, 0),
        ([[2], [1]], [140 / 47], -865 / 1363, 11.84388808),
        ([[1], [1]], [460 / 29], -5 / 29, 1.344690380),
        ([[-0.45], [1]], [1400 / 841], 170 / 841, 16.61117717),
    ],
)
def test_stay_or_go_fixed_points_and_biases(phi, w, direction, error):
    arguments = (*examples.stay_or_go(), 0, phi)
    assert ac.td_fixed_point(*arguments) == approx_exact(w)
    assert ac.actor_direction(*arguments) == approx_exact([direction])
    assert ac.value_error(*arguments) == approx_exact(error)
    assert ac.bias_from_error(*arguments) == approx_exact([direction - 170 / 841])
    assert ac.bias_from_residual(*arguments) == approx_exact([direction - 170 / 841])


def test_stay_or_go_state_distribution_and_actor_update():
    model = examples.stay_or_go()
    assert ac.state_law(*model, 0) == approx_exact([20 / 29, 9 / 29])
    field = -10 * P * (1 - P) * (63 * P + 55) / ((9 * P + 10) * (27 * P + 10))
    assert ac.actor_direction(*model, THETAS, [[2], [1]]) == approx_exact(field)
    score = ac.visit_score(*model, 0)
    assert score[0] / score[1] == approx_exact([-0.45])


def test_stay_or_go_compatible_critics():
    model = examples.stay_or_go()
    for target, w, direction in [("return", 34 / 29, 170 / 841), ("td", -1, -5 / 29)]:
        assert ac.compatible_critic(*model, 0, target) == approx_exact([w])
        assert ac.fisher_matrix(*model, 0) @ [w] == approx_exact([direction])


def test_stay_or_go_gae_update_changes_sign():
    def compute_direction(trace):
        return ac.actor_direction(*examples.stay_or_go(), 0, [[2], [1]], [140 / 47], actor_trace=trace)[0]

    assert optimize.brentq(compute_direction, 0, 1) == approx_exact(0.6840648478)


def test_stay_or_go_projected_flow_stops_on_the_boundary():
    field = ac.MeanField(*examples.stay_or_go())
    assert field.slow_flow(0, times=[100], box=(-2, 2)).theta == approx_exact([[2]])
    assert field.flow(0, [0, 0], ratio=0.1, times=[3000], box=(-2, 2)).theta == approx_exact([[2]])
    assert field.actor(2) == approx_exact([0.05553771851])
    assert not field.is_equilibrium(2) and not field.is_equilibrium(30)
    with pytest.raises(ValueError, match="No equilibrium"):
        field.equilibrium(0)


def test_stay_or_go_restart_bug_learns_the_squared_discount():
    mdp, policy = examples.stay_or_go(0.5)
    bug = ac.MDP(0.5 * mdp.P + 0.5 * mdp.start, mdp.R, 0.5, mdp.start)
    squared = ac.evaluate(mdp.replace(gamma=0.25), policy, 0).v
    assert np.ptp(ac.td_fixed_point(bug, policy, 0, sampling="unbroken") - squared) == approx_exact(0)


@pytest.mark.parametrize("c", [0.2, 1, 3])
def test_cycling_jacobian(c):
    field = ac.MeanField(*examples.cycling())
    L = [[2 * c / 3, -2 * c / 15, 2 * c / 15], [5 / 2, -3 / 10, 1 / 5], [-5 / 2, 1 / 5, -3 / 10]]
    assert field.jacobian(0, ratio=c) == approx_exact(L)
    assert np.poly(field.eigenvalues(0, c)) == approx_exact(
        np.polymul([1, 1 / 10], [1, 1 / 2 - 2 * c / 3, c / 3])
    )


def test_cycling_equilibrium():
    field = ac.MeanField(*examples.cycling())
    cosh, mean = 2 * np.cosh(THETAS), 2 * np.sinh(THETAS) / (2 * np.cosh(THETAS) + 4)
    slope = cosh / (cosh + 4) - mean**2
    assert field.actor(THETAS) == approx_exact(-6 * mean * slope * (2.5 * cosh - 2) / (cosh + 1))
    assert field.equilibrium(0.7) == approx_exact([0])
    assert field.fixed_point(0) == approx_exact([15, 15])
    assert field.slow_jacobian(0) == approx_exact([[-2 / 3]])
    assert field.eigenvalues(0, [0.75])[0, 1:] == approx([-0.5j, 0.5j])


@pytest.mark.parametrize("K", [1e-6, 1, 7, 1e6])
def test_cycling_critical_ratio(K):
    mdp, policy = examples.cycling(K)
    twice = ac.Softmax(np.repeat(policy.features, 2, axis=-1), policy.offset)
    assert ac.MeanField(mdp, policy).critical_ratio(0) == approx(3 / (4 * K), rel=1e-8)
    assert ac.MeanField(mdp, twice).critical_ratio([1, -1]) == approx(3 / (8 * K), rel=1e-8)
    assert ac.MeanField(mdp, policy, np.tile(np.eye(2), 2)).critical_ratio(0) == approx(3 / (2 * K), rel=1e-8)


def test_cycling_minimum_is_unstable_at_every_ratio():
    assert ac.MeanField(*examples.cycling(-1)).critical_ratio(0) == 0


@pytest.mark.parametrize(
    ("c", "amplitude", "period", "mean_J"),
    [
        (0.8, 0.42357912, 11.8436664, 14.846286),
        (1, 0.88783746, 9.9603585, 14.266445),
        (2, 1.58929179, 6.7288219, 12.249253),
        (10, 2.28658347, 3.5427797, 8.819488),
    ],
)
def test_cycling_limit_cycle_amplitude_and_period(c, amplitude, period, mean_J):
    model = examples.cycling()
    times = (380 if c < 1 else 110) + np.linspace(0, period, 4001)
    theta = (
        ac.MeanField(*model)
        .flow(amplitude / 2, ac.td_fixed_point(*model, amplitude / 2), ratio=c, times=times)
        .theta
    )
    assert theta.max() == approx(amplitude, rel=1e-4)
    assert theta[-1] == approx(theta[0], abs=1e-4)
    assert ac.evaluate(*model, theta[1:]).J.mean() == approx(mean_J, rel=1e-4)


def test_cycling_stationary_covariance():
    field = ac.MeanField(*examples.cycling())
    assert field.long_run_covariance(0) == approx_exact([[71, 20, -20], [20, 46.5, 0], [-20, 0, 46.5]])
    assert field.long_run_covariance(0, lags=False)[0] == approx_exact([87, 30, -30])
    for c in (0.001, 0.1, 0.25, 0.5):
        variance = 3 * (7100 * c + 4221) / (100 * (3 - 4 * c))
        assert field.stationary_covariance(0, c)[0, 0] / c == approx_exact(variance)
    with pytest.raises(ValueError, match="not asymptotically stable"):
        field.stationary_covariance(0, 0.8)


def test_cycling_tracking_error():
    field, time = ac.MeanField(*examples.cycling()), 0.4208851942
    assert integrate.quad(lambda theta: 1 / field.actor(theta)[0], 1.5, 1)[0] == approx_exact(time)
    assert field.slow_flow(1.5, times=[time]).theta[0] == approx([1], rel=1e-7)
    noise, lag = field.tracking(1)
    assert noise == approx_exact(275.5844856)
    assert lag == approx_exact([-33.87456048, -48.22379809])
    for c, beta, error in [(0.004, 4e-3, 1.170), (0.004, 1e-3, 0.344), (0.008, 1e-4, 0.361)]:
        _, theta, w = field.flow(1.5, field.fixed_point(1.5), ratio=c, times=[time / c])
        assert beta * noise + np.sum((w - field.fixed_point(theta)) ** 2) == approx(error, abs=5e-4)


@pytest.mark.parametrize(
    ("p", "gamma", "variances"),
    [
        (3 / 4, 0.9, [45417 / 4864, 957 / 4864, 3 / 64]),
        (1 / 2, 0.9, [1981 / 304, 81 / 304, 0]),
        (9 / 10, 0, [9 / 10000, 36 / 625, 36 / 625]),
    ],
)
def test_one_state_estimator_variances(p, gamma, variances):
    for kind, variance in zip(["return", "baseline", "td"], variances, strict=True):
        estimate = ac.estimator(*examples.one_state(gamma), logit(p), kind)
        assert estimate.mean == approx_exact([p * (1 - p)])
        assert estimate.variance == approx_exact(variance)


@pytest.mark.parametrize(
    ("p", "mean", "variances"),
    [(2 / 5, 12 / 125, np.array([156, 876, 1776]) / 15625), (1 / 2, 0, [0, 1 / 16, 1 / 8])],
)
def test_two_step_mismatch_episode_variances(p, mean, variances):
    for kind, variance in zip(["return", "td", "baseline"], variances, strict=True):
        estimate = ac.estimator(*examples.two_step_mismatch(), logit(p), kind)
        assert estimate.episode_mean == approx_exact([mean])
        assert estimate.episode_covariance == approx_exact([[variance]])


@pytest.mark.parametrize("beta", [1 / 10, 1 / 20, 1 / 100])
def test_sticky_chain_constant_step_bias(beta):
    def compute_bias(phi, sampling="unbroken"):
        arguments = (*examples.sticky_chain(), [0, 0], phi)
        mean = ac.td_stationary_mean(*arguments, beta=beta, sampling=sampling)
        return mean - ac.td_fixed_point(*arguments, sampling=sampling)

    assert compute_bias(ONE_TWO) == approx_exact([1133 * beta / (34 * (54 * beta + 17))])
    assert compute_bias(None) == approx_exact(np.array([-1, 1]) * 5 * beta / (2 * (3 * beta + 8)))
    assert compute_bias([[1], [1]]) == approx_exact([0])
    assert compute_bias(ONE_TWO, [0.5, 0.5]) == approx_exact([0])


def test_sticky_chain_first_order_bias_coefficient():
    arguments = (*examples.sticky_chain(), [0, 0], ONE_TWO)
    assert ac.td_fixed_point(*arguments, sampling="unbroken") == approx_exact([20 / 51])
    assert ac.td_bias_coefficient(*arguments, sampling="unbroken") == approx_exact([1133 / 578])
    small, large = (ac.td_stationary_mean(*arguments, beta=b, sampling="unbroken") for b in (0.01, 0.02))
    assert 2 * small - large - 20 / 51 == approx_exact([0.001134871613])
    with pytest.raises(ValueError, match="diverges"):
        ac.td_stationary_mean(*arguments, beta=3, sampling="unbroken")


@pytest.mark.parametrize(("p", "q"), [(0.9, 0.9), (0.3, 0.6)])
def test_aliased_fork_off_policy_actor_updates(p, q):
    arguments, b = (*examples.aliased_fork(), logit([p, q])), examples.FORK_BEHAVIOUR

    def compute_update(correction, **more):
        return ac.actor_direction(*arguments, behaviour=b, correction=correction, **more)

    first, distribution = p * (1 - p) * (3 * q - 1) / 2, ac.state_law(*arguments, behaviour=b)
    assert distribution == approx_exact([1 / 2, 1 / 8, 3 / 8, 0])
    assert compute_update("none") == approx_exact([-3 / 128, -3 / 128])
    assert compute_update("ratios") == approx_exact([first, -q * (1 - q) / 8])
    assert compute_update("emphatic") == approx_exact([first, q * (1 - q) * (12 * p - 5) / 8])
    ratios = ac.occupancy_ratios(*arguments, b)
    assert compute_update("ratios", state_weights=ratios) == approx_exact(
        [first, q * (1 - q) * (3 * p - 1) / 2]
    )


def test_w_to_2w_td_matrix_and_follow_on_moments():
    arguments, sticky = (*examples.w_to_2w(), 40), examples.sticky_behaviour()

    def compute_td_matrix(**choices):
        return ac.td_system(*arguments, ONE_TWO, behaviour=sticky, sampling="unbroken", **choices)[0][0, 0]

    ratios = ac.occupancy_ratios(*arguments, sticky, "unbroken", towards="unbroken")
    assert compute_td_matrix(correction="ratios") == approx_exact(-1 / 5)
    assert compute_td_matrix(correction="emphatic") == approx_exact(17 / 5)
    assert compute_td_matrix(correction="ratios", state_weights=ratios) == approx_exact(2 / 5)
    m = ac.update_weights(*arguments, behaviour=sticky, sampling="unbroken", correction="emphatic")
    assert m == approx_exact([1 / 2, 19 / 2])
    assert ac.follow_on_moments(*arguments, sticky, sampling="unbroken") == approx((10, 226, 0.9))
    uniform = ac.follow_on_moments(*arguments, np.full((2, 2), 0.5), sampling="unbroken")
    assert uniform == approx((10, np.inf, 81 / 50))


def test_baird_star_is_stable_only_with_emphatic_weights():
    arguments = (*examples.baird_star(), 40, examples.BAIRD_FEATURES)
    choices = {"behaviour": examples.BAIRD_BEHAVIOUR, "sampling": "unbroken"}
    z = ac.td_eigenvalues(*arguments, correction="ratios", **choices)
    assert z[:2] == approx_exact([-0.2392504642, -0.0221781072])
    z = ac.td_eigenvalues(*arguments, correction="emphatic", **choices)
    assert len(z) == 7 and z[0].real > 0


def test_two_state_chain_mixing_time_and_long_run_variance():
    assert ac.mixing_time(*examples.two_state_chain(0.01, 0.03), [0, 0]) == 27
    assert ac.mixing_time(*examples.two_state_chain(1, 1), [0, 0]) == np.inf
    with pytest.raises(ValueError, match="multichain"):
        ac.mixing_time(*examples.two_state_chain(0, 0), [0, 0])
    # With a zero feature the gain's update is R - gain, so its long-run variance is the reward's.
    field = ac.MeanField(*examples.two_state_chain(0.01, 0.03), [[0], [0]], objective="average")
    assert field.fixed_point([0, 0]) == approx_exact([0, 3 / 4])
    assert field.long_run_covariance([0, 0])[-1, -1] == approx_exact(147 / 16)


def test_invest_average_and_discounted_updates():
    average = ac.actor_direction(*examples.invest(), THETAS, objective="average")
    assert average == approx_exact(P * (1 - P) / (1 + P) ** 2)
    assert ac.actor_direction(*examples.invest(0.01, 100 / 101), THETAS) == approx_exact(0 * P)


def test_short_corridor_optimum_is_found_and_stable():
    field = ac.MeanField(*examples.short_corridor())
    theta = field.equilibrium(-1)
    assert expit(theta) == approx_exact([2 - np.sqrt(2)])
    assert field.critical_ratio(theta) > 0


def test_cycling_tracking_lag_and_hopf_bifurcation():
    field, c = ac.MeanField(*examples.cycling()), 1e-4
    _, theta, w = field.flow(
        1.5, field.fixed_point(1.5), ratio=c, times=[0.4208851942 / c], rtol=1e-11, atol=1e-12
    )
    predicted = np.sum((c * field.tracking(1).lag) ** 2)
    assert np.sum((w - field.fixed_point(theta)) ** 2) / predicted - 1 == approx(0.0048, abs=5e-5)
    # Near the threshold the cycle attracts slowly, so bracket it: small amplitudes grow, large ones shrink.
    times = np.linspace(0, 100, 4001)
    starts = np.array([[0.1], [0.4]])
    amplitudes = abs(
        field.flow(starts, field.fixed_point(starts), ratio=0.76, times=times, rtol=1e-6).theta[..., 0]
    )
    early, late = amplitudes[:, 1000:2000].max(axis=1), amplitudes[:, 3000:].max(axis=1)
    assert early[0] < late[0] < 1.93 * np.sqrt(0.01) < late[1] < early[1]


def test_aliased_fork_emphatic_update_is_a_gradient():
    model, b = examples.aliased_fork(), examples.FORK_BEHAVIOUR
    distribution = ac.state_law(*model, [0, 0], behaviour=b)
    assert ac.td_fixed_point(*model, [[40, 40], [-40, -40]]) @ distribution == approx_exact([5 / 4, 7 / 8])
    interest = model.mdp.start / np.where(distribution, distribution, 1)
    step = ac.actor_direction(*model, [1, 2], behaviour=b, correction="emphatic", state_weights=interest)
    assert step == approx_exact(ac.evaluate(*model, [1, 2]).gradient)


def test_objectives_of_the_examples():
    assert (
        approx_exact((2 * (P**2 + 8 * P + 35) / (P + 6))[:, 0])
        == ac.evaluate(*examples.wrong_way(), THETAS).J
    )
    gain = ac.td_fixed_point(*examples.wrong_way(), THETAS, objective="average")[:, -1:]
    expected = (P**2 + 4 * P + 7) / (P + 2)
    assert gain == approx_exact(expected)
    assert ac.td_fixed_point(*examples.stay_or_go(), [[-40], [40]])[:, 0] == approx_exact([10, 360 / 19])
    assert ac.td_fixed_point(*examples.aliased_fork(), logit([0.9, 0.9]))[0] == approx_exact(1.63)
    assert ac.best_fit(*examples.two_state_chain(), [0, 0], objective="average") == approx_exact(
        [6.25, -18.75, 0.75]
    )
    for gamma, value in [(0.9, 127 / 136), (0.99, 397 / 496), (0.999, 3097 / 4096)]:
        assert (1 - gamma) * ac.td_fixed_point(*examples.two_state_chain(gamma=gamma), [0, 0])[
            0
        ] == approx_exact(value)
