"""``MeanField`` of a rule, against the closed forms, hand calculations and the sampler."""

import gymnasium
import hard_models
import numpy as np
import pytest
from random_models import build_random_mdp, build_random_policy
from sampling_cases import CASES, compute_mean_fields

import acbook as ac
from acbook import rules
from acbook._compiler import first_order

CYCLING = ac.examples.cycling()


def assert_close(actual, expected, tolerance=1e-7):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max() + 1e-13)


def build_both_fields(name, **extra_choices):
    """The closed forms, and the field of the same method's rule."""
    mdp, policy, theta, choices = CASES[name].build()
    w, choices = choices.pop("w"), choices | extra_choices
    rule = rules.differential if "objective" in choices else rules.td
    fields = (
        ac.MeanField(mdp, policy, **choices),
        ac.MeanField(mdp, policy, rule=rule, **choices | {"correction": None}),
    )
    return *fields, theta, w


ONE_STEP = ["tabular", "terminal", "undiscounted", "linear", "long-features", "nine-actions"]


@pytest.mark.parametrize("name", [*ONE_STEP, "unbroken", "iid", "average", "ratios"])
@pytest.mark.parametrize("weights", [None, [1, 0.5, 2, 0.1, 3]])
def test_td_rule_matches_the_closed_form(name, weights):
    closed_form, field, theta, w = build_both_fields(name, state_weights=weights)
    thetas = np.stack([theta, -theta])
    for method, arguments in [
        *((method, (thetas, w)) for method in ("actor", "critic", "fixed_point")),
        *((method, (theta, w)) for method in ("jacobian", "long_run_covariance")),
        *((method, (theta,)) for method in ("actor", "slow_jacobian", "long_run_covariance")),
    ]:
        assert_close(getattr(field, method)(*arguments), getattr(closed_form, method)(*arguments))
    for actual, expected in zip(field.tracking(theta), closed_form.tracking(theta), strict=True):
        assert_close(actual, expected)


def test_numpy_backend_matches_the_closed_form(monkeypatch):
    for name in ("terminal", "long-features", "nine-actions"):
        closed_form, field, theta, w = build_both_fields(name)
        monkeypatch.setattr(first_order, "probe_backend", lambda _: ImportError())
        assert_close(field.jacobian(theta, w), closed_form.jacobian(theta, w))
        assert_close(field.long_run_covariance(theta, w), closed_form.long_run_covariance(theta, w))


@pytest.mark.parametrize("scale", [1, 1e-7, 1e6])
def test_cycling_stability_and_flows_match_the_closed_form(scale):
    model = ac.examples.cycling(scale)
    closed_form, field = ac.MeanField(*model), ac.MeanField(*model, rule=rules.td)
    theta, c = field.equilibrium(0.5), 0.5 / scale
    assert abs(theta) < 1e-9 and not field.is_equilibrium(1e-4) and not field.is_equilibrium(30)
    assert field.critical_ratio(theta) * scale == pytest.approx(0.75, rel=1e-7)
    assert_close(field.eigenvalues(theta, c), closed_form.eigenvalues(theta, c))
    assert_close(field.stationary_covariance(theta, c), closed_form.stationary_covariance(theta, c))
    flows = [f.flow(1, [0, 0], ratio=c, times=[1, 20]) for f in (field, closed_form)]
    assert_close(flows[0].w, flows[1].w, 1e-5)
    assert_close(*(f.slow_flow(1, times=[0.1 / scale]).theta for f in (field, closed_form)), 1e-6)


@pytest.mark.parametrize("name", ["sarsa", "many-actions", "compatible", "natural", "compatible-td"])
def test_action_value_critics_match_their_closed_forms(name):
    mdp, policy, theta, choices = CASES[name].build()
    expected, w, critic = (
        compute_mean_fields(mdp, policy, theta, choices),
        choices.pop("w"),
        choices.pop("critic"),
    )
    field = ac.MeanField(mdp, policy, critic, **choices)
    assert_close(field.actor(theta, w), expected[0])
    assert_close(field.critic(theta, w), expected[1])
    if isinstance(critic, ac.Sarsa):
        assert_close(
            field.fixed_point(theta), ac.sarsa_fixed_point(mdp, policy, theta, critic.features, **choices)
        )
    else:
        assert_close(
            field.fixed_point(theta), ac.compatible_critic(mdp, policy, theta, critic.target, **choices)
        )


def test_short_corridor_natural_actor_converges_to_the_optimum():
    mdp, policy = ac.examples.short_corridor()
    field = ac.MeanField(mdp, policy, ac.Compatible(natural=True))
    assert_close(field.actor(1) * ac.evaluate(mdp, policy, 1).horizon, ac.natural_gradient(mdp, policy, 1))
    theta = field.equilibrium(0)
    assert 1 / (1 + np.exp(-theta)) == pytest.approx(2 - np.sqrt(2)) and field.critical_ratio(theta) > 0


@pytest.mark.parametrize(
    "choices", [{"critic": ac.Sarsa()}, {"rule": rules.tdc}, {"rule": rules.entropy_bonus}]
)
def test_sampled_updates_match_the_mean_and_covariance(choices):
    mdp = build_random_mdp(2, 3, 2, 0.6, terminal=1)
    policy, theta = build_random_policy(2, mdp, 2)
    w, runs = np.arange(6.0 if "critic" in choices else 3.0), 4000
    choices = choices | ({"memory": {"u": [1, -2, 0]}} if choices.get("rule") is rules.tdc else {})
    field = ac.MeanField(mdp, policy, **choices)
    samples = np.hstack(
        ac.sample_updates(mdp, policy, theta, w=w, steps=2000, burn_in=50, runs=runs, **choices)
    )
    Gamma = field.long_run_covariance(theta, w) / 2000
    std = np.sqrt(Gamma.diagonal())
    mean = np.append(field.actor(theta, w), field.critic(theta, w))
    assert (abs(samples.mean(axis=0) - mean) <= 5 * std / np.sqrt(runs)).all()
    tolerance = 5 * np.sqrt(2 / runs) * np.outer(std, std)
    assert (abs(np.cov(samples.T) - Gamma) <= tolerance).all()


def test_tdc_on_w_to_2w_is_stable_above_two_twenty_fifths():
    choices = {"behaviour": ac.examples.sticky_behaviour(), "rule": rules.tdc, "sampling": "unbroken"}
    for k, stable in (0.079, False), (0.081, True):
        field = ac.MeanField(
            *ac.examples.w_to_2w(), ac.examples.ONE_TWO_FEATURES, constants={"k": k}, **choices
        )
        assert (np.linalg.eigvals(field.jacobian(40)[1:, 1:]).real.max() < 0) == stable
    flow = field.flow(40, [1], {"u": [0.5]}, ratio=0, times=[0, 1])
    assert flow.w.shape == flow.memory["u"].shape == (2, 1) and flow.memory["u"][0] == 0.5
    assert field.memory([3, 4]) == {"u": [4]}


@pytest.mark.parametrize("units", [1, [1e-6, 1e5]])
@pytest.mark.parametrize("rule", [rules.tdc, rules.target_network])
def test_tdc_and_target_network_keep_the_td_fixed_point_in_any_units(rule, units):
    mdp, policy, theta, choices = CASES["linear"].build()
    w = ac.MeanField(mdp, policy, choices["critic"] * units, rule=rule).fixed_point(theta)[:2]
    assert_close(w * units, ac.td_fixed_point(mdp, policy, theta, choices["critic"]))


def test_clipped_td_error_converges_to_the_huber_estimate():
    """Rewards 0 and 10 with probabilities 3/4 and 1/4, clipped at 1: the zero is where 3 w / 4 = 1 / 4."""

    def apply_huber_td(p, x, alpha, beta):
        p.w += beta * np.clip(rules.td_error(p, x), -1, 1) * x.phi

    mdp = ac.MDP.from_transitions([(0, 0, 0, 0.75, 0), (0, 0, 0, 0.25, 10)], gamma=0)
    field = ac.MeanField(mdp, ac.Softmax.tabular(mdp), rule=apply_huber_td)
    assert_close(field.fixed_point(0, [[-50], [5]]), [[1 / 3]] * 2)
    assert_close(field.jacobian(0)[1, 1], -0.75)
    assert_close(field.jacobian(0, [0.999])[1, 1], -0.75)
    with pytest.raises(ac.NoAnswer, match="kink"):
        field.jacobian(0, [1])


@pytest.mark.parametrize(
    ("step", "derivative"),
    [
        (lambda w, b: w + np.clip(b * 7, -0.1, 0.1), 7),
        (lambda w, b: w + np.maximum(-3 * b, 0) + abs(-2 * b), 2),
        (lambda w, b: (1 - b) * w + b**2, -2),
        (lambda w, b: w * np.exp(3 * b) / (1 + b), 4),
        (lambda w, b: np.clip(w + b, -2, 2), 0),
        (lambda w, b: np.clip(w - b, -2, 2), -1),
        (lambda w, b: np.sqrt(w**2 + np.tanh(b)) * (1 + b) ** 1.5, 3.25),
    ],
)
def test_update_is_the_first_order_term_in_the_step_size(step, derivative):
    def rule(p, x, alpha, beta):
        p.w = step(p.w, beta)

    model = *ac.examples.one_state(), 0
    assert_close(ac.MeanField(*model[:2], rule=rule).critic(0, [2]), derivative)
    assert_close(ac.sample_updates(*model, rule=rule, w=[2], steps=3, runs=1).critic, derivative)


def test_forest_entropy_bonus_equilibrium_has_action_values_as_logits():
    mdp, policy = ac.examples.forest()
    field = ac.MeanField(mdp, policy, rule=rules.entropy_bonus, constants={"tau": 1})
    theta = field.equilibrium(np.zeros(6))
    q = ac.evaluate(mdp, policy, theta).q
    assert_close(theta.reshape(3, 2), q - q.mean(axis=1, keepdims=True))


@pytest.mark.parametrize("name", hard_models.MODELS)
@pytest.mark.parametrize("shift", [0, 1e9])
def test_on_hard_models_the_rule_has_six_digits_or_refuses(name, shift):
    mdp = hard_models.MODELS[name]()
    mdp = mdp if mdp.is_terminal.any() else hard_models.transform_rewards(mdp, shift=shift)
    choices = {"objective": "average"} if mdp.gamma is None else {}
    policy = ac.Softmax.grouped(mdp, np.arange(mdp.n_states) % 2)
    theta = np.sin(np.arange(policy.n_params))
    field = ac.MeanField(mdp, policy, rule=rules.differential if choices else rules.td, **choices)
    closed_form = ac.MeanField(mdp, policy, **choices)
    for method in ("fixed_point", "actor", "is_equilibrium"):
        try:
            actual = getattr(field, method)(theta)
        except ac.NoAnswer as error:
            assert "float64" in str(error)
        else:
            expected = getattr(closed_form, method)(theta) * 1.0
            np.testing.assert_allclose(actual * 1.0, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("bound", [1e-4, 0.01, 0.3, 0.5, 2])
@pytest.mark.parametrize("saturate", [lambda x: np.clip(x, -1, 1), np.tanh])
def test_narrow_saturating_function_has_derivative_one_at_zero(bound, saturate):
    def apply_momentum(p, x, alpha, beta):
        p.theta += alpha * bound * saturate(p.g / bound)
        p.g += beta * (rules.td_error(p, x) * x.psi - p.g)
        rules.td(p, x, 0, beta)

    field = ac.MeanField(*CYCLING, rule=apply_momentum, memory={"g": "theta"})
    assert field.jacobian(0)[0, -1] == pytest.approx(1, rel=1e-6)
    assert field.critical_ratio(0) == pytest.approx(9 / 16, rel=1e-6)


def test_constant_memory_acts_as_a_lookup_table():
    def apply_state_bonus(p, x, alpha, beta):
        x.reward += p.bonus[x.state]
        rules.td(p, x, alpha, beta)

    mdp, policy = CYCLING
    field = ac.MeanField(mdp, policy, rule=apply_state_bonus, memory={"bonus": [1, -2]})
    assert_close(field.fixed_point(0.3), ac.evaluate(mdp.replace(R=mdp.R + np.c_[[1, -2]]), policy, 0.3).v)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"rule": rules.adam}, "p.m moves by an amount that does not shrink"),
        ({"rule": rules.traces}, "trace has no mean field"),
        ({"rule": lambda p, x, a, b: rules.td(p, x, b, b)}, "p.theta moves with beta"),
        ({"rule": lambda p, x, a, b: rules.td(p, x, a, 0.1)}, "p.w moves by an amount"),
        ({"rule": lambda p, x, a, b: rules.td(p, x, a, np.sqrt(b))}, "applies sqrt"),
        ({"rule": lambda p, x, a, b: setattr(p, "w", p.w + b)}, "update of p.w is not 0"),
        ({"rule": rules.tdc, "constants": {"k": [1, 2]}}, "one number here"),
        ({"rule": rules.td, "replay": 4}, "does not support replay"),
    ],
)
def test_rules_without_a_field_are_refused(choices, message):
    with pytest.raises(ValueError, match=message):
        ac.MeanField(*CYCLING, **choices).actor(0.5)


@pytest.mark.parametrize("rule", [None, rules.td])
def test_mismatched_batch_shapes_are_reported(rule):
    thetas, ws = np.zeros((3, 1)), np.zeros((4, 2))
    with pytest.raises(ValueError, match=r"must broadcast; got \(3,\) and \(4,\)"):
        ac.MeanField(*CYCLING, rule=rule).actor(thetas, ws)
    with pytest.raises(ValueError, match="must broadcast"):
        ac.actor_direction(*CYCLING, thetas, w=ws)


def test_sarsa_weights_may_omit_the_appended_terminal_state():
    mdp = ac.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.9)
    field, w = ac.MeanField(mdp, ac.Softmax.tabular(mdp), ac.Sarsa()), np.arange(64.0)
    assert_close(field.critic(np.zeros(68), w), field.critic(np.zeros(68), np.append(w, np.zeros(4))))


def test_simulation_results_are_valid_field_arguments():
    mdp, policy = ac.examples.invest(0.1)
    out = ac.simulate(mdp, policy, 0, objective="average", alpha=0.01, beta=0.1, steps=50, runs=2)
    theta, w, gain = out.theta[0, -1], out.w[0, -1], out.gain[0, -1]
    expected = ac.MeanField(mdp, policy, objective="average").critic(theta, [*w, gain])
    assert_close(ac.MeanField(mdp, policy, objective="average", gain=gain).critic(theta, w), expected)
    field = ac.MeanField(mdp, policy, objective="average", rule=rules.differential)
    assert_close(field.critic(theta, w, {"gain": gain}), expected)
    ac.simulate(mdp, policy, 0, objective="average", w=field.fixed_point(0), alpha=0, beta=0, steps=1)
    with pytest.raises(ValueError, match="flow needs w"):
        field.flow(0, ratio=1, times=[1])


@pytest.mark.parametrize("rule", [None, rules.td])
@pytest.mark.parametrize("S", [20, 150, 300])
def test_chain_mdp_reduced_jacobian_matches_the_complex_step(S, rule):
    """Only S - 1 correct actions in a row earn 1, so J = p^(S - 1) gamma^(S - 2)."""
    P, R, n = np.zeros((S, 2, S)), np.zeros((S, 2)), S - 1
    P[:, 0, -1] = P[np.arange(S), 1, np.minimum(np.arange(S) + 1, n)] = R[-2, 1] = 1
    mdp = ac.MDP(P, R, 0.9, start=np.eye(S)[0], terminal=[n])
    field = ac.MeanField(mdp, ac.Softmax(np.tile([[0], [1]], (S, 1, 1))), rule=rule)

    def compute_update(theta):  # the gradient of J divided by the effective horizon
        p = 1 / (1 + np.exp(-theta))
        return n * (1 - p) * p**n * 0.9 ** (n - 1) * (1 - 0.9 * p) / (1 - (0.9 * p) ** n)

    np.testing.assert_allclose(field.slow_jacobian(0), compute_update(1e-20j).imag / 1e-20, rtol=1e-7)


def test_q_learning_fixed_point_with_a_tied_maximum():
    def apply_q_learning(p, x, alpha, beta):
        best = p.w[x.next_state * 2 + np.arange(2)].max()
        p.w += beta * (x.reward + x.gamma * best - p.w @ x.phi) * x.phi

    mdp, policy = ac.examples.stay_or_go()  # in the state 'away' both actions have the same value
    w = ac.MeanField(mdp, policy, ac.Sarsa(), rule=apply_q_learning).fixed_point(0)
    assert_close(w.reshape(2, 2), mdp.R + mdp.gamma * mdp.P @ ac.optimal(mdp).v)
    with pytest.raises(ac.NoAnswer, match="kink"):
        ac.MeanField(mdp, policy, ac.Sarsa(), rule=apply_q_learning).jacobian(0)


def test_momentum_that_contains_the_step_size_is_refused():
    """Its expected update is ten times that of one step from zero velocity."""

    def apply_heavy_ball(p, x, alpha, beta):
        p.velocity = 0.9 * p.velocity + beta * rules.td_error(p, x) * x.phi
        p.w += p.velocity

    choices = {"rule": apply_heavy_ball, "memory": {"velocity": "w"}}
    with pytest.raises(ac.NoAnswer, match="does not shrink"):
        ac.MeanField(*CYCLING, **choices)
    with pytest.raises(ac.RuleError, match="momentum"):
        ac.sample_updates(*ac.examples.stay_or_go(), 0, w=[1, 2], steps=10, runs=2, **choices)


@pytest.mark.parametrize(
    ("function", "derivative"),
    [
        (lambda u: abs(u[0]), None),
        (lambda u: np.sign(u[0]), None),
        (lambda u: np.floor(u[0]), None),
        (lambda u: u[0] % 1, None),
        (lambda u: np.max(u), None),
        (lambda u: np.linalg.norm(u), None),
        (lambda u: np.clip(u[0], -abs(u[1]), abs(u[1])), None),
        (lambda u: 1e-6 * abs(u[0]) + np.tanh(u[0]), None),
        (lambda u: np.sign(u[0]) * abs(u[0]), 1),
        (lambda u: np.maximum(u[0], 0) + np.minimum(u[0], 0), 1),
        (lambda u: u[0] * abs(u[0]) + 2 * u[0], 2),
        (lambda u: u[0] / np.maximum(1, np.linalg.norm(u)), 1),
        (lambda u: np.tanh(1e13 * u[0]), 1e13),
    ],
)
def test_tied_branch_is_refused_only_if_it_causes_a_kink_or_a_jump(function, derivative):
    def rule(p, x, alpha, beta):
        p.theta += alpha * function(p.u)
        p.u -= beta * p.u

    field = ac.MeanField(*CYCLING, rule=rule, memory={"u": np.zeros(10)})
    if derivative is None:
        with pytest.raises(ac.NoAnswer, match="kink or a jump"):
            field.jacobian(0)
    else:
        assert field.jacobian(0)[0, 3] == pytest.approx(derivative)
