"""A multilayer perceptron over the states of a finite MDP, with one set of parameters for each run."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from acbook._arrays import get_array_module, to_array
from acbook.models.validation import (
    Array,
    require_memory,
    to_finite_array,
    validate_integer,
    validate_number,
    validate_option,
    validate_seed,
)


class MLP:
    """A fully connected network, evaluated at every state at once.

    A run's parameters are one flat vector, which holds each layer's weights ``[fan_in, fan_out]`` and then
    its biases. Methods take them as ``[run, n_params]``, or with any other leading axes.

    :param inputs: the observation of each state, ``[S, d]``.
    :param hidden: the width of each hidden layer; ``()`` gives a linear model.
    :param outputs: ``A`` for an actor's logits ``[run, S, A]``, or ``None`` for a critic's ``[run, S]``.
    :param activation: ``"tanh"`` or ``"relu"``.
    """

    #: The length of one run's parameter vector.
    n_params: int

    def __init__(
        self,
        inputs: ArrayLike,
        hidden: Sequence[int] = (64,),
        outputs: int | None = None,
        activation: Literal["tanh", "relu"] = "tanh",
    ) -> None:
        self._inputs = to_finite_array("inputs", inputs, (None, None))
        self._activation = validate_option("activation", activation, "tanh", "relu")
        state_count, input_width = self._inputs.shape
        widths = [validate_integer("inputs.shape[1]", input_width, 1)]
        widths += [validate_integer("Each width in hidden", width, 1) for width in np.atleast_1d(hidden)]
        widths.append(1 if outputs is None else validate_integer("outputs", outputs, 1))
        self._output_shape = (state_count,) if outputs is None else (state_count, widths[-1])
        self._layer_shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(widths)]
        self.n_params = sum(rows * columns for rows, columns in self._layer_shapes)
        self._bytes_per_run = 24 * (self.n_params + state_count * sum(widths[1:]))
        self._last_pass: tuple[Array, list[Array]] | None = None

    def init_parameters(self, runs: int = 1, seed: int = 0, output_scale: float = 1.0) -> Array:
        """Draw weights from N(0, 1 / fan_in), with zero biases, as ``[runs, n_params]``.

        A run's draw depends only on ``seed`` and its index. ``output_scale`` multiplies the last layer, so
        0.01 starts an actor near the uniform policy.
        """
        runs = validate_integer("runs", runs, 1)
        require_memory(f"Networks for {runs:,} runs", runs * self._bytes_per_run)
        generator = np.random.default_rng(validate_seed(seed))
        parameters = generator.standard_normal((runs, self.n_params))
        for weights, biases in self._split_layers(parameters):
            weights /= np.sqrt(weights.shape[-2])
            biases[...] = 0
        weights *= validate_number("output_scale", output_scale)
        return parameters

    def forward(self, parameters: ArrayLike) -> Array:
        """Return the outputs at every state: ``[run, S, outputs]``, or ``[run, S]`` for a critic."""
        parameters = self._validate_parameters(parameters)
        weights, biases = self._split_layers(parameters)[-1]
        outputs = self._compute_activations(parameters)[-1] @ weights + biases
        return outputs.reshape(*parameters.shape[:-1], *self._output_shape)

    def backward(self, parameters: ArrayLike, output_gradient: ArrayLike) -> Array:
        """Return the gradient of ``sum(output_gradient * forward(parameters))``, as ``[run, n_params]``."""
        parameters = self._validate_parameters(parameters)
        xp, batch_shape = get_array_module(parameters), parameters.shape[:-1]
        upstream = to_array("output_gradient", output_gradient, xp)
        if upstream.shape != (*batch_shape, *self._output_shape):
            raise ValueError(
                f"output_gradient must have the shape of forward(parameters), "
                f"{(*batch_shape, *self._output_shape)}; got {upstream.shape}."
            )
        upstream = upstream.reshape(*batch_shape, len(self._inputs), -1)
        activations, layers = self._compute_activations(parameters), self._split_layers(parameters)
        gradient = xp.empty(parameters.shape)
        for depth, (weight_gradient, bias_gradient) in reversed(
            list(enumerate(self._split_layers(gradient)))
        ):
            inputs, (weights, _) = activations[depth], layers[depth]
            weight_gradient[...] = inputs.swapaxes(-1, -2) @ upstream
            bias_gradient[...] = xp.ones((1, len(self._inputs))) @ upstream
            if depth:
                upstream = upstream @ weights.swapaxes(-1, -2)
                upstream *= 1 - inputs**2 if self._activation == "tanh" else inputs > 0
        return gradient

    def _validate_parameters(self, parameters: ArrayLike) -> Array:
        array = to_array("parameters", parameters, get_array_module(parameters))
        if array.shape[-1:] != (self.n_params,):
            raise ValueError(f"parameters must have shape (runs, {self.n_params}); got {array.shape}.")
        runs = array.size // self.n_params
        require_memory(f"Networks for {runs:,} runs", runs * self._bytes_per_run)
        return array

    def _split_layers(self, parameters: Array) -> list[tuple[Array, Array]]:
        """Return views of each layer's weights and biases."""
        layers, offset = [], 0
        for rows, columns in self._layer_shapes:
            layer = parameters[..., offset : offset + rows * columns]
            layer = layer.reshape(*parameters.shape[:-1], rows, columns)
            layers.append((layer[..., :-1, :], layer[..., -1:, :]))
            offset += rows * columns
        return layers

    def _compute_activations(self, parameters: Array) -> list[Array]:
        """Return each layer's input. ``backward`` reuses those of ``forward`` if the parameters are equal."""
        xp = get_array_module(parameters)
        if self._last_pass is not None:
            last_parameters, activations = self._last_pass
            if type(last_parameters) is type(parameters) and xp.array_equal(last_parameters, parameters):
                return activations
        activations = [xp.asarray(self._inputs)]
        for weights, biases in self._split_layers(parameters)[:-1]:
            units = activations[-1] @ weights
            units += biases
            activations.append(
                xp.tanh(units, out=units) if self._activation == "tanh" else xp.maximum(units, 0)
            )
        self._last_pass = parameters.copy(), activations
        return activations
