"""Call a rule on symbolic ``p`` and ``x``."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from acbook import rules
from acbook._compiler.errors import RuleError, raise_rule_error
from acbook._compiler.ir.builder import ACTIVE_BUILDER
from acbook._compiler.rule.spec import KernelSpec, get_array_name
from acbook._compiler.rule.transition import TransitionFields
from acbook._compiler.tracing.loops import ArrayRef
from acbook._compiler.tracing.scalar import Scalar, get_zero
from acbook._compiler.tracing.traced_array import TracedArray, to_value
from acbook._compiler.tracing.vector import Value, Vector

#: The array that holds each variable of a ``KernelSpec``.
VariableArrays = Mapping[str, ArrayRef]
#: Built-in rules see these as structural zeros, unless a keyword declares them.
_OPTIONAL_NAMES = "z_theta", "z_w", "scores", "actor_trace", "critic_trace"


class _TracedParameters:
    """``p``: the variables, which a rule may assign, and the constants."""

    _spec: KernelSpec

    def __init__(self, spec: KernelSpec, variables: Mapping[str, Value]) -> None:
        optional = dict.fromkeys(_OPTIONAL_NAMES if spec.rule is None else (), get_zero())
        constants = {name: ArrayRef(get_array_name(name))[0] for name in spec.constant_names}
        values = {**optional, **variables, **constants}
        vars(self).update({name: TracedArray(value) for name, value in values.items()}, _spec=spec)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        names = ", ".join(known for known in vars(self) if known != "_spec")
        hint = "objective='average'" if name.startswith("gain") else "memory={...} or constants={...}"
        raise_rule_error(f"There is no p.{name}; p has {names}. Add it with {hint}.")

    def __setattr__(self, name: str, value: object) -> None:
        shape = getattr(self, name).shape
        if name in self._spec.constant_names:
            raise_rule_error(f"p.{name} is a constant. To let the rule assign it, move it to memory.")
        array = value if isinstance(value, TracedArray) else TracedArray(to_value(value))
        if array.shape != shape and name in dict(self._spec.variables):
            raise_rule_error(
                f"p.{name} has shape {shape}, and is assigned shape {array.shape}. Its initial value fixes "
                "its shape: for a vector, initialise it with an array, 'w' or 'theta'."
            )
        vars(self)[name] = array


class _TracedTransition:
    """``x``. A rule may assign its fields. Those that it reads join the builder's ``accessed_names``."""

    def __init__(self, fields: TransitionFields) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> TracedArray:
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(self._fields, name):
            names = ", ".join(known for known in dir(self._fields) if known[0] != "_")
            raise_rule_error(f"A transition has no x.{name}. Its fields are {names}.")
        ACTIVE_BUILDER.get().accessed_names.add(name)
        return vars(self).setdefault(name, TracedArray(getattr(self._fields, name)))


def _apply_built_in_rule(spec: KernelSpec, p: Any, x: Any, alpha: Any, beta: Any) -> None:
    """The rule that the keywords of ``simulate`` select."""
    if spec.is_average_reward:
        rules.learn_gain(p, x, beta * x.weight)
    weighted_alpha, weighted_beta = alpha * x.weight * x.gamma_t, beta * x.weight
    has_traces = not {"actor_trace", "critic_trace"}.isdisjoint(spec.constant_names)
    compatible = rules.compatible if spec.fits_returns else rules.compatible_td
    by_critic = {"state": rules.td, "sarsa": rules.sarsa, "compatible": compatible}
    rule = rules.natural if spec.is_natural else by_critic[spec.critic_kind]
    if spec.is_emphatic:
        rules.emphatic(p, x, alpha, beta)
    elif spec.fits_returns or not (has_traces or spec.is_natural):
        rule(p, x, weighted_alpha, weighted_beta)
    elif spec.critic_kind == "state":
        rules.traces(p, x, alpha, beta)
    else:  # the actor of this rule, with the critic of TD(lambda)
        zero: Any = TracedArray(get_zero())
        x.carry = x.carry if has_traces else zero
        rule(p, x, weighted_alpha, zero)
        rules.traces(p, x, zero, beta)


def load_variables(spec: KernelSpec, arrays: VariableArrays) -> dict[str, Value]:
    return {name: Vector.from_array(arrays[name], n) if n else arrays[name][0] for name, n in spec.variables}


def call_rule(
    spec: KernelSpec, variables: Mapping[str, Value], fields: TransitionFields, alpha: Scalar, beta: Scalar
) -> dict[str, Value]:
    """Call the rule once, and return the new values of ``variables``."""
    rule: Any = spec.rule or partial(_apply_built_in_rule, spec)
    p = _TracedParameters(spec, variables)
    returned = rule(p, _TracedTransition(fields), TracedArray(alpha), TracedArray(beta))
    updated = {name: to_value(getattr(p, name)).astype(float) for name in variables}
    if returned is not None and all(updated[name] is value for name, value in variables.items()):
        raise RuleError("The rule returns a value and changes nothing. Update p in place: p.w += ...")
    return updated


def apply_rule(
    spec: KernelSpec, arrays: VariableArrays, fields: TransitionFields, alpha: Scalar, beta: Scalar
) -> dict[str, Value]:
    """Return the new value of each variable, without storing it.

    Unless a user's rule reads them, ``x.weight`` scales both step sizes and ``x.gamma_t`` scales alpha.
    """
    variables, accessed_names = load_variables(spec, arrays), ACTIVE_BUILDER.get().accessed_names
    updated = call_rule(spec, variables, fields, alpha, beta)
    weight = 1.0 if spec.rule is None or "weight" in accessed_names else fields.weight
    gamma_t = 1.0 if spec.rule is None or "gamma_t" in accessed_names else fields.gamma_t
    weighted_alpha, weighted_beta = alpha * weight * gamma_t, beta * weight
    pairs = (alpha, weighted_alpha), (beta, weighted_beta)
    if all(old.node is new.node and old.tangent is new.tangent for old, new in pairs):
        return updated
    return call_rule(spec, variables, fields, weighted_alpha, weighted_beta)
