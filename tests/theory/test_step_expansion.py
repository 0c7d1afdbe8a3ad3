"""Rules whose dependence on the step sizes is unusual: each has its true mean field, or is refused."""

import numpy as np
import pytest

import acbook as ac
from acbook.rules import td, td_error

MODEL = ac.examples.stay_or_go()


def divide_by_beta(p, x, alpha, beta):
    step = beta * td_error(p, x)
    p.theta += alpha / beta * step * x.psi


def take_norm_of_step(p, x, alpha, beta):
    step = beta * td_error(p, x) * x.phi
    p.w += np.linalg.norm(step) * x.phi


def take_norm_of_difference(p, x, alpha, beta):
    before = p.w.copy()
    td(p, x, 0, beta)
    p.theta += alpha * (np.linalg.norm(p.w - before) > 0) * x.psi


def use_geometric_mean(p, x, alpha, beta):
    td(p, x, np.sqrt(alpha * beta), beta)


def branch_on_product_of_steps(p, x, alpha, beta):
    delta = td_error(p, x)
    td(p, x, alpha * ((alpha * delta) * (beta * delta) > 0), beta)


def round_step_down(p, x, alpha, beta):
    p.theta += alpha * np.floor(beta * td_error(p, x)) * x.psi


def store_step_in_memory(p, x, alpha, beta):
    p.theta += alpha * np.sign(p.u) * x.psi
    p.u = beta * td_error(p, x)


def branch_on_square_of_clipped_step(p, x, alpha, beta):
    td(p, x, alpha * (np.clip(beta * x.reward, -1, 1) ** 2 > 0), beta)


def compare_step_sizes(p, x, alpha, beta):
    td(p, x, alpha * (alpha < beta), beta)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (divide_by_beta, "applies divide"),
        (take_norm_of_step, "applies sqrt"),
        (take_norm_of_difference, "applies sqrt"),
        (use_geometric_mean, "applies sqrt"),
        (branch_on_product_of_steps, "branches on a product"),
        (branch_on_square_of_clipped_step, "branches on a product"),
        (round_step_down, "applies floor"),
        (store_step_in_memory, r"p\.u (moves|depends)"),
    ],
)
def test_rule_without_a_first_order_expansion_is_refused(rule, message):
    with pytest.raises(ValueError, match=message):
        ac.MeanField(*MODEL, rule=rule, memory={"u": 0})
    with pytest.raises(ValueError, match=message):
        ac.sample_updates(*MODEL, 0, w=[1, 2], steps=5, runs=1, rule=rule, memory={"u": 0})


def test_field_that_depends_on_the_ratio_of_step_sizes_is_refused():
    with pytest.raises(ac.RuleError, match="ratio of step sizes"):
        ac.MeanField(*MODEL, rule=compare_step_sizes)


@pytest.mark.parametrize(
    ("update", "initial_value"),
    [
        (lambda u, r, beta: r + (1 - beta) * (u - r), 0),
        (lambda u, r, beta: np.clip(u + beta * (r - u), -9, 5), 5),
    ],
)
def test_running_mean_with_rounding_or_a_projection_has_a_mean_field(update, initial_value):
    def rule(p, x, alpha, beta):
        p.u = update(p.u, x.reward, beta)

    choices = {"rule": rule, "memory": {"u": initial_value}, "sampling": [0, 1]}  # the reward is 4
    assert ac.MeanField(*MODEL, **choices).critic(0, [0, 0])[-1] == pytest.approx(4 - initial_value)
    sampled = ac.sample_updates(*MODEL, 0, w=[0, 0], steps=5, runs=1, **choices)
    assert sampled.critic[0, -1] == pytest.approx(4 - initial_value)
