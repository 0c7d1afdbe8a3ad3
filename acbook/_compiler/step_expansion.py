"""Check that a rule's update has the first-order expansion in the step sizes that a mean field assumes."""

from functools import partial

import numpy as np

from acbook._compiler.errors import RuleError
from acbook._compiler.ir.builder import build_program
from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import NamedArrays, Node, infer_array_specs
from acbook._compiler.rule.apply import apply_rule
from acbook._compiler.rule.spec import KernelSpec, RuleInputs, get_array_name
from acbook._compiler.rule.transition import Sample, StatePolicy, TransitionFields
from acbook._compiler.term_analysis import BRANCH, CONSTANT, HIGHER_ORDER, Terms, analyse_terms
from acbook._compiler.tracing.loops import ArrayRef, Index, iterate_range
from acbook._compiler.tracing.vector import Vector

_FLOAT_FIELDS = "reward", "gamma", "action_probability", "carry", "gamma_t"
#: A placeholder of the right dtype for each column of a list of transitions.
TRANSITION_ARRAYS: NamedArrays = {
    f"transition.{name}": np.zeros(1, float if name in _FLOAT_FIELDS else np.int64) for name in Sample._fields
}
_COMPARISONS = Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL
#: The operations that are not differentiable where this operand is 0.
_SINGULAR_OPERANDS = {Op.DIVIDE: 1, Op.FMOD: 1, Op.SQRT: 0, Op.POWER: 0, Op.LOG: 0, Op.FLOOR: 0}


def load_transition(spec: KernelSpec, theta: ArrayRef, index: Index, has_carry: bool) -> TransitionFields:
    """The fields of ``x`` for one row of ``TRANSITION_ARRAYS``."""
    sample = Sample(*(ArrayRef(name)[index] for name in TRANSITION_ARRAYS))
    sample = sample if has_carry else sample._replace(carry=None)
    policy = StatePolicy(spec, theta, sample.state)
    if spec.critic_kind == "state":
        return TransitionFields(spec, sample._replace(next_action=None), policy)
    return TransitionFields(spec, sample, policy, StatePolicy(spec, theta, sample.next_state))


def _emit_new_values(spec: KernelSpec) -> None:
    arrays = {name: ArrayRef(get_array_name(name)) for name, _ in spec.variables}
    fields = load_transition(spec, arrays["theta"], 0, has_carry=True)
    for name, value in apply_rule(spec, arrays, fields, ArrayRef("alpha")[0], ArrayRef("beta")[0]).items():
        vector = value if isinstance(value, Vector) else Vector(1, lambda _: value)  # noqa: B023
        for k in iterate_range(vector.length):
            ArrayRef(f"new.{name}")[k] = vector.get_entry(k)


def validate_step_expansion(inputs: RuleInputs, separate_step_sizes: bool) -> None:
    """Raise :class:`RuleError` unless forward-mode differentiation at ``alpha = beta = 0`` gives the update.

    With ``separate_step_sizes``, it must be ``alpha g`` for theta and ``beta h`` for all else, at any ratio.
    """
    spec = inputs.spec
    if spec.rule is None:
        return
    variables = [name for name, _ in spec.variables]
    names = (
        "alpha",
        "beta",
        *map(get_array_name, [*variables, *inputs.constants]),
        *(f"new.{x}" for x in variables),
    )
    specs = infer_array_specs(inputs.arrays | TRANSITION_ARRAYS | dict.fromkeys(names, np.zeros(1)), {})
    program, step_sizes = (
        build_program(partial(_emit_new_values, spec), specs).program,
        {"alpha": "alpha", "beta": "beta"},
    )
    terms, unclipped_terms = (
        analyse_terms(program, step_sizes, ignores_clips) for ignores_clips in (False, True)
    )
    for node in terms:
        if isinstance(node, Node):
            node_terms = unclipped_terms if node.op in _COMPARISONS else terms
            _validate_operation(node, [node_terms[arg] - {BRANCH} for arg in node.args], separate_step_sizes)
    for name in variables if separate_step_sizes else ():
        expected, other = ("alpha", "beta") if name == "theta" else ("beta", "alpha")
        if other in terms[f"new.{name}"]:
            raise RuleError(
                f"p.{name} moves with {other}. In a mean field theta moves with alpha, and w and the memory "
                f"move with beta. Write this step size as a constant times {expected}."
            )


def _validate_operation(node: Node, operands: list[Terms], separate_step_sizes: bool) -> None:
    if (
        node.op in _SINGULAR_OPERANDS
        and (terms := operands[_SINGULAR_OPERANDS[node.op]])
        and CONSTANT not in terms
    ):
        raise RuleError(
            f"The rule applies {node.op.name.lower()} to a quantity that vanishes with the step sizes, so "
            "its update is not differentiable at alpha = beta = 0. Multiply by the step size last, and "
            "write a ratio of step sizes as a constant."
        )
    if node.op in _COMPARISONS and node.args[0] is not node.args[1]:
        terms = operands[0] | operands[1]
        if terms == {HIGHER_ORDER} or (separate_step_sizes and {"alpha", "beta"} <= terms):
            raise RuleError(
                "The rule branches on a product or a ratio of step sizes, which an expansion to first order "
                "cannot decide. Compare the updates before multiplying them by alpha or beta."
            )
