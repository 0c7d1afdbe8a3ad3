"""Verify a rule's trace: execute the function on NumPy values, and compare it with the compiled program."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.random import Generator

from acbook._compiler.backends import get_executor_class
from acbook._compiler.errors import RuleError
from acbook._compiler.ir.builder import ACTIVE_BUILDER, build_program
from acbook._compiler.ir.program import PER_RUN, ArraySpec, NamedArrays, infer_array_specs
from acbook._compiler.rule.apply import call_rule, load_variables
from acbook._compiler.rule.external_state import find_opaque_state
from acbook._compiler.rule.spec import RuleInputs, get_array_name
from acbook._compiler.rule.stores import Target, store_values
from acbook._compiler.rule.transition import Sample, StatePolicy, TransitionFields
from acbook._compiler.tracing.loops import ArrayRef
from acbook.models.validation import Array

ADVICE = "A rule is traced once and compiled. Keep what changes in memory, and draw no random numbers."
#: A large model gets fewer samples, so that their variables hold at most about ``MAX_ENTRY_COUNT`` numbers.
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT, MAX_ENTRY_COUNT = 2, 32, 2**16
RELATIVE_TOLERANCE = 1e-10
#: Relative perturbations of the inputs that test for ill-conditioning: 40 of one ulp, then larger ones.
PERTURBATIONS = np.finfo(float).eps * 2.0 ** np.arange(-40, 24).clip(0)


class _ConcreteParameters(SimpleNamespace):
    def __setattr__(self, name: str, value: object) -> None:
        """As in the traced ``p``, a Python number or list becomes a NumPy value."""
        vars(self)[name] = value if isinstance(value, np.ndarray) else np.array(value)[()]


def verify_rule(inputs: RuleInputs) -> None:
    """Raise ``RuleError`` if the function and its trace differ on random transitions and parameters."""
    rng = np.random.default_rng(0)
    arguments = _sample_variables(inputs, rng)
    sample_count = len(arguments["alpha"])
    results, fields = _run_trace(inputs, arguments | _sample_transitions(inputs, sample_count, rng))
    samples = [{name: x[k] for name, x in (arguments | fields).items()} for k in range(sample_count)]
    with np.errstate(all="ignore"):
        if source := find_opaque_state(inputs.spec.rule, partial(_execute_rule, inputs, samples[0])):
            raise RuleError(f"The rule reads {source}. {ADVICE}")
        expected = np.array([_execute_rule(inputs, sample) for sample in samples])
        mismatches = np.isfinite(expected) & ~(abs(results - expected) <= RELATIVE_TOLERANCE * abs(expected))
        for k in np.flatnonzero(mismatches.any(axis=1)):
            errors = np.where(mismatches[k], abs(results[k] - expected[k]), 0)
            if (index := _find_unexplained_error(inputs, samples[k], expected[k], errors, rng)) is not None:
                raise RuleError(
                    f"On one transition the compiled rule sets {_describe_entry(inputs, index)} to "
                    f"{results[k, index]:.12g}, but the function, run on NumPy values, sets it to "
                    f"{expected[k, index]:.12g}. Does it test the type of a value, or modify an array after "
                    f"assigning it to p? {ADVICE}"
                )


def _sample_variables(inputs: RuleInputs, rng: Generator) -> NamedArrays:
    """Return ``p`` and the step sizes, with the sample as the first axis.

    Memory is its initial value plus noise. In half the samples the noise is positive, as a variance requires.
    """
    entry_count = sum(variable.size for variable in inputs.spec.variables)
    count = min(max(MAX_ENTRY_COUNT // entry_count, MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT)
    arrays = {name: rng.uniform(0.01, 0.5, count) for name in ("alpha", "beta")}
    for variable in inputs.spec.variables:
        noise = rng.uniform(-1, 1, (count, variable.size))
        noise[::2] = abs(noise[::2])
        values = noise + inputs.memory.get(variable.name, np.zeros(1)).flat[: variable.size]
        arrays[get_array_name(variable.name)] = values if variable.length else values[:, 0]
    return arrays | {
        get_array_name(name): rng.choice(x.ravel(), count) for name, x in inputs.constants.items()
    }


def _sample_transitions(inputs: RuleInputs, count: int, rng: Generator) -> NamedArrays:
    """Return the fields of ``Sample``, for outcomes drawn uniformly from the model's."""
    mdp = inputs.method.mdp
    outcomes = rng.integers(len(mdp.outcomes.next), size=count)
    state, action = np.divmod(np.searchsorted(mdp.outcomes.first, outcomes, "right") - 1, mdp.n_actions)
    next_state = mdp.outcomes.next[outcomes]
    terminated = mdp.is_terminal[next_state]
    integers = {
        "state": state,
        "action": action,
        "next_state": next_state,
        "next_action": np.argmax(mdp.available[next_state] * rng.random((count, mdp.n_actions)), axis=1),
        "terminated": terminated,
        "truncated": ~terminated & (rng.random(count) < 0.25),
    }
    floats: NamedArrays = {
        name: rng.uniform(0.1, 1, count) for name in ("action_probability", "carry", "gamma_t")
    }
    floats |= {"reward": mdp.outcomes.reward[outcomes], "gamma": inputs.method.gamma * ~terminated}
    return {name: x.astype(np.int64) for name, x in integers.items()} | floats


def _run_trace(inputs: RuleInputs, arguments: NamedArrays) -> tuple[Array, NamedArrays]:
    """Run the traced rule on each sample. Return the concatenated variables, and the fields of ``x`` read."""
    spec, count = inputs.spec, len(arguments["alpha"])
    shared = {name: x if x.ndim == 1 else x[0] for name, x in inputs.arrays.items()}
    per_run = {name: x.reshape(count, -1).copy() for name, x in arguments.items()}
    arrays = {name: ArrayRef(get_array_name(name)) for name, _ in spec.variables}
    outputs: NamedArrays = {}  # for each field that the rule reads, an array of its shape and dtype

    def take_step() -> None:
        builder, sample = ACTIVE_BUILDER.get(), Sample(*(ArrayRef(name)[0] for name in Sample._fields))
        policy, next_policy = (
            StatePolicy(spec, arrays["theta"], s) for s in (sample.state, sample.next_state)
        )
        fields = TransitionFields(spec, sample, policy, None if spec.critic_kind == "state" else next_policy)
        values = call_rule(
            spec, load_variables(spec, arrays), fields, ArrayRef("alpha")[0], ArrayRef("beta")[0]
        )
        for field in sorted(builder.accessed_names):
            name, value = f"x.{field}", getattr(fields, field)
            outputs[name] = np.zeros((count, *value.shape), value.dtype)
            builder.arrays[name] = ArraySpec("float64", PER_RUN)
            store_values({Target(ArrayRef(name)): value})
        store_values({Target(arrays[name]): value for name, value in values.items()})

    program, constant_arrays, _ = build_program(take_step, infer_array_specs(shared, per_run))
    per_run |= {name: np.zeros((count, output[0].size)) for name, output in outputs.items()}
    executor = get_executor_class("numpy")(program, shared | constant_arrays, per_run)
    executor.advance({}, 1)
    for name, output in outputs.items():
        output[...] = executor.read(name).reshape(output.shape)
    return np.hstack([executor.read(array.name) for array in arrays.values()]), outputs


def _execute_rule(inputs: RuleInputs, sample: NamedArrays) -> Array:
    """Call the function on copies of one sample's values, and return the concatenated variables."""
    rule: Any = inputs.spec.rule
    p_names = (*dict(inputs.spec.variables), *inputs.spec.constant_names)
    p = _ConcreteParameters(**{name: sample[get_array_name(name)].copy() for name in p_names})
    x = SimpleNamespace(**{name[2:]: value.copy() for name, value in sample.items() if name[:2] == "x."})
    try:
        rule(p, x, sample["alpha"], sample["beta"])
        variables = [
            np.reshape(getattr(p, variable.name), variable.size) for variable in inputs.spec.variables
        ]
    except FloatingPointError:
        raise
    except Exception as error:
        raise RuleError(
            f"The rule can be traced, but on NumPy values it raises {error!r}. {ADVICE}"
        ) from None
    return np.concatenate(variables, dtype=float)


def _find_unexplained_error(
    inputs: RuleInputs, sample: NamedArrays, expected: Array, errors: Array, rng: Generator
) -> int | None:
    """Return the index of an error that neither rounding nor a structural zero explains, if there is one."""
    for _ in range(8):
        if not np.array_equal(_execute_rule(inputs, sample), expected, equal_nan=True):
            raise RuleError(f"The rule gives different results for the same arguments. {ADVICE}")
    try:
        with np.errstate(all="raise", under="ignore"):
            _execute_rule(inputs, sample)
    except FloatingPointError:  # an inf or a NaN arose, which a structural zero ignores by design
        return None
    unexplained = errors != 0
    for size in PERTURBATIONS:
        perturbed = {name: _perturb_values(values, size, rng) for name, values in sample.items()}
        change = abs(_execute_rule(inputs, perturbed) - expected)
        unexplained &= np.isfinite(change) & ~(errors <= 16 * change)
        if not unexplained.any():
            return None
    return int(unexplained.argmax())


def _perturb_values(values: Array, size: float, rng: Generator) -> Array:
    """Integer values, such as those of a one-hot vector, are exact and stay unchanged."""
    if values.dtype != float:
        return values
    return values * (1 + size * rng.integers(-1, 2, values.shape) * (values != np.floor(values)))


def _describe_entry(inputs: RuleInputs, index: int) -> str:
    for variable in inputs.spec.variables:
        if index < variable.size:
            break
        index -= variable.size
    return f"p.{variable.name}[{index}]" if variable.length else f"p.{variable.name}"
