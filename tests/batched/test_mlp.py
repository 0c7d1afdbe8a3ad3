"""``MLP`` against a direct implementation, differentiated by the complex-step method."""

from itertools import pairwise

import numpy as np
import pytest

import acbook as ac

INPUTS = np.random.default_rng(0).normal(size=(6, 3))


def evaluate_network(parameters, widths, activation):
    units, entries = INPUTS, iter(parameters)
    for depth, (fan_in, fan_out) in enumerate(pairwise(widths)):
        if depth:
            units = np.tanh(units) if activation == "tanh" else units * (units.real > 0)
        weights = np.array([[next(entries) for _ in range(fan_out)] for _ in range(fan_in)])
        units = units @ weights + [next(entries) for _ in range(fan_out)]
    return units


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize(("hidden", "outputs"), [((), 2), ((5,), None), ((4, 3), 2)])
def test_outputs_and_gradients_match_complex_step(hidden, outputs, activation):
    network, widths = ac.MLP(INPUTS, hidden, outputs, activation), (3, *hidden, outputs or 1)
    rng = np.random.default_rng(1)
    parameters = rng.normal(size=(2, network.n_params))
    network.forward(parameters)
    parameters += 0.1  # in place, so the cached activations are stale
    upstream = rng.normal(size=(2, 6, outputs) if outputs else (2, 6))
    gradient, output = network.backward(parameters, upstream), network.forward(parameters)
    for run in range(2):
        np.testing.assert_allclose(
            output[run].ravel(), evaluate_network(parameters[run], widths, activation).ravel()
        )
        shifted = parameters[run] + 1e-30j * np.eye(network.n_params)
        jacobian = [evaluate_network(x, widths, activation).imag.ravel() * 1e30 for x in shifted]
        np.testing.assert_allclose(gradient[run], jacobian @ upstream[run].ravel(), atol=1e-12)
    np.testing.assert_allclose(network.backward(parameters[1], upstream[1]), gradient[1], atol=1e-12)


def test_initialisation_depends_on_seed_and_run_and_has_the_stated_scale():
    network = ac.MLP(INPUTS, (400,), 2)
    parameters = network.init_parameters(50, seed=3, output_scale=0.1)
    np.testing.assert_array_equal(network.init_parameters(2, seed=3, output_scale=0.1), parameters[:2])
    weights, biases, output_weights, output_biases = np.split(parameters, [1200, 1600, 2400], axis=1)
    assert not biases.any() and not output_biases.any() and (parameters[0] != parameters[1]).any()
    assert (weights.std(), output_weights.std()) == pytest.approx((3**-0.5, 0.1 / 20), rel=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ac.MLP(np.ones(3)), "inputs must have shape"),
        (lambda: ac.MLP(INPUTS, (4, 0)), "hidden"),
        (lambda: ac.MLP(INPUTS, activation="gelu"), "activation must be"),
        (lambda: ac.MLP(INPUTS).forward(np.ones((2, 3))), "parameters must have shape"),
        (lambda: ac.MLP(INPUTS, ()).backward(np.ones((2, 4)), np.ones(6)), "output_gradient must have"),
        (lambda: ac.MLP(INPUTS).init_parameters(10**9), "GiB"),
    ],
)
def test_invalid_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
