"""Six digits on each field's documented scale, and invariance under model transformations."""

from types import SimpleNamespace

import hard_models as hard
import numpy as np
import oracle
import pytest
from oracle import assert_matches_oracle, assert_six_digits
from random_models import build_random_mdp

import acbook as ac
from acbook._numerics import factorisation
from acbook._numerics.iterative import IterativeSolver
from acbook.exact import chain

MODELS = hard.MODELS | {"random": lambda: build_random_mdp(0, 6, terminal=1, unavailable=2)}
MODELS |= {
    f"rare events {seed}": lambda seed=seed, gamma=gamma: hard.build_rare_events(
        seed, gamma=gamma, terminal=seed % 2
    )
    for seed, gamma in enumerate([1 - 1e-7, 1, 1 - 1e-15, 0.5, 0.999], start=2)
}
OBJECTIVES = {
    "discounted": (ac.evaluate, oracle.evaluate_discounted),
    "average": (ac.evaluate_average, oracle.evaluate_average),
}

every_model = pytest.mark.parametrize("name", MODELS)
both_objectives = pytest.mark.parametrize("objective", OBJECTIVES)


@pytest.fixture(params=["dense", "sparse", "superlu", "iterative"])
def solver_path(request, monkeypatch):
    """Force small models through each solver that large models use."""
    if request.param != "dense":
        monkeypatch.setattr(chain, "is_dense", lambda _: False)
    if solver := {"superlu": factorisation._factorise_superlu, "iterative": IterativeSolver}.get(
        request.param
    ):
        monkeypatch.setattr(factorisation, "_factorise_sparse_chain", solver)


def draw_logits(mdp, logit_std):
    return logit_std * np.random.default_rng(mdp.n_states).normal(size=mdp.R.shape)


def select_fields(values, expected, batch=(), states=slice(None)):
    """The fields that the oracle computes, for one member of a batch and for these states in this order."""
    fields = {name: getattr(values, name)[batch] for name in vars(expected.scale)}
    fields["gradient"] = fields["gradient"].reshape(fields["advantage"].shape)
    fields = {name: value[states] if np.ndim(value) else value for name, value in fields.items()}
    return SimpleNamespace(**fields | {"gradient": fields["gradient"].ravel()})


ORACLE_CACHE = {}


def build_case(name, objective, logit_std=1, entropy=0):
    """A model, logits, the function under test and the oracle's answer, which is cached."""
    mdp, (evaluate, solve) = MODELS[name](), OBJECTIVES[objective]
    theta = draw_logits(mdp, logit_std)
    if (key := (name, objective, logit_std, entropy)) not in ORACLE_CACHE:
        ORACLE_CACHE[key] = solve(mdp, ac.Softmax.tabular(mdp).probabilities(theta.ravel()), entropy)
    return mdp, theta, lambda m, t: evaluate(m, ac.Softmax.tabular(m), t, entropy=entropy), ORACLE_CACHE[key]


@every_model
@both_objectives
@pytest.mark.parametrize(("logit_std", "entropy"), [(1, 0), (20, 0), (3, 0.5)])
def test_every_field_has_six_digits(name, objective, logit_std, entropy, solver_path):
    mdp, theta, evaluate, expected = build_case(name, objective, logit_std, entropy)
    assert_matches_oracle(evaluate(mdp, theta.ravel()), expected)


@every_model
@both_objectives
def test_each_member_of_a_mixed_conditioning_batch_has_six_digits(name, objective):
    (mdp, moderate, evaluate, expected), (_, extreme, _, extreme_expected) = (
        build_case(name, objective, s) for s in (1, 20)
    )
    values = evaluate(mdp, np.tile([moderate.ravel(), extreme.ravel()], (8, 1, 1)))
    assert_matches_oracle(select_fields(values, expected, (3, 0)), expected)
    assert_matches_oracle(select_fields(values, expected, (7, 1)), extreme_expected)


@every_model
@both_objectives
def test_fields_are_invariant_under_state_permutation(name, objective):
    mdp, theta, evaluate, expected = build_case(name, objective)
    for order in (np.arange(mdp.n_states)[::-1], np.random.default_rng(0).permutation(mdp.n_states)):
        values = evaluate(hard.permute_states(mdp, order), theta[order].ravel())
        assert_matches_oracle(select_fields(values, expected, states=order.argsort()), expected)


@every_model
@both_objectives
@pytest.mark.parametrize("stay", [0.5, 1 - 1e-14])
def test_fields_are_invariant_under_an_unreachable_state(name, objective, stay, solver_path):
    mdp, theta, evaluate, expected = build_case(name, objective)
    values = evaluate(hard.add_unreachable_state(mdp, -1e12, stay), np.append(theta, theta[0]))
    assert_matches_oracle(select_fields(values, expected, states=slice(-1)), expected)


@every_model
@both_objectives
@pytest.mark.parametrize("scale", [2.0**-200, 2.0**200])
def test_advantage_and_gradient_scale_with_rewards_and_features(name, objective, scale):
    mdp, theta, _, expected = build_case(name, objective)
    units = 10.0 ** np.random.default_rng(0).integers(-12, 12, mdp.R.size)
    policy = ac.Softmax(np.diag(units).reshape(*mdp.R.shape, -1))
    values = OBJECTIVES[objective][0](hard.transform_rewards(mdp, scale), policy, theta.ravel() / units)
    assert_six_digits(values.advantage / scale, expected.advantage, expected.scale.advantage)
    assert_six_digits(values.gradient / scale / units, expected.gradient, expected.scale.gradient)


@pytest.mark.parametrize(
    "mdp",
    [
        hard.build_stay_or_go(0.9999),
        hard.build_double_well(20, (0.3, 0.4), 0.99),
        hard.build_absorbing_penalty(-7),
    ],
)
@both_objectives
@pytest.mark.parametrize("shift", [1e6, -1e9, 1e13])
def test_advantage_is_invariant_under_reward_shift(mdp, objective, shift, solver_path):
    (evaluate, solve), policy = OBJECTIVES[objective], ac.Softmax.tabular(mdp)
    values = evaluate(hard.transform_rewards(mdp, shift=shift), policy, draw_logits(mdp, 1).ravel())
    expected = solve(mdp, values.policy)
    for field in {"advantage", "gradient", "h"} & set(vars(expected)):
        scale = getattr(expected.scale, field) + 1e-15 * abs(shift)  # the shift's own last digit
        assert_six_digits(getattr(values, field), getattr(expected, field), scale, field)


@every_model
def test_optimal_values_have_six_digits_under_model_transformations(name):
    mdp = MODELS[name]()
    S, table = mdp.n_states, np.eye(mdp.n_actions)
    expected = oracle.evaluate_discounted(
        mdp, table[oracle.find_optimal_actions(mdp, ac.optimal(mdp).actions)]
    )
    order = np.random.default_rng(0).permutation(S)
    for other, states, scale in (
        (mdp, slice(S), 1),
        (hard.permute_states(mdp, order), order.argsort(), 1),
        (hard.add_unreachable_state(mdp), slice(S), 1),
        (hard.transform_rewards(mdp, 2.0**-200), slice(S), 2.0**-200),
    ):
        optimum = ac.optimal(other)
        assert_six_digits(optimum.v[states] / scale, expected.v, expected.scale.v)
        assert_six_digits(
            ac.evaluate_table(mdp, table[optimum.actions[states]]).v, expected.v, expected.scale.v
        )


@pytest.mark.parametrize("name", [name for name in MODELS if name != "absorbing penalty"])
def test_optimal_gain_has_six_digits_under_model_transformations(name):
    mdp = MODELS[name]()
    order, optimum = np.random.default_rng(0).permutation(mdp.n_states), ac.optimal_average(mdp)
    expected = oracle.evaluate_average(mdp, optimum.policy)
    assert (expected.advantage <= 1e-6 * expected.scale.advantage).all()
    assert_six_digits(optimum.h, expected.h, expected.scale.h)
    for other in (mdp, hard.permute_states(mdp, order), hard.add_unreachable_state(mdp)):
        assert_six_digits(ac.optimal_average(other).gain, expected.gain, expected.scale.gain)


@pytest.mark.parametrize(
    "name", ["wells", "adverse drift", "absorbing penalty", "rare events", "rare events 2", "rare events 4"]
)
@both_objectives
def test_kl_regularised_fields_have_six_digits(name, objective):
    """The oracle gets the equivalent entropy-regularised model, whose rewards include tau log reference."""
    mdp, (evaluate, solve) = MODELS[name](), OBJECTIVES[objective]
    policy, theta = ac.Softmax.tabular(mdp), draw_logits(mdp, 3).ravel()
    reference = policy.probabilities(10 * np.random.default_rng(1).normal(size=policy.n_params))
    equivalent = mdp.replace(R=mdp.R + 0.5 * np.log(reference) * ~mdp.is_terminal[:, None])
    evaluation = evaluate(mdp, policy, theta, entropy=0.5, reference=reference)
    assert_matches_oracle(evaluation, solve(equivalent, evaluation.policy, 0.5))
