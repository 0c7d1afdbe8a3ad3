"""The one entry point that traces a step which applies a rule."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial

from acbook._compiler.errors import RuleError
from acbook._compiler.ir.builder import Trace, build_program
from acbook._compiler.ir.program import ArraySpec
from acbook._compiler.rule.external_state import snapshot_external_state
from acbook._compiler.rule.spec import RuleInputs
from acbook._compiler.rule.verification import ADVICE, verify_rule

#: The most recent rules that passed verification, each with its trace.
_VERIFIED_TRACES: deque[tuple[object, Trace]] = deque(maxlen=16)


def trace_step(
    step: Callable[..., None], inputs: RuleInputs, array_specs: Mapping[str, ArraySpec], *arguments: Hashable
) -> Trace:
    """Trace ``step(inputs.spec, *arguments)``, and verify a user's rule.

    A built-in rule's trace is cached. A user's rule is traced at every call, so that no edit is missed.
    """
    if inputs.spec.rule is None:
        return _trace_built_in(step, (inputs.spec, *arguments), tuple(array_specs.items()))
    try:
        trace = _trace_user_rule(
            partial(build_program, partial(step, inputs.spec, *arguments), array_specs), inputs
        )
    except RuleError as error:  # its message locates the fault, so the compiler's frames are dropped
        raise error.with_traceback(None) from None
    if "rho" in trace.accessed_names:
        inputs.method.require_coverage()
    return trace


@lru_cache(256)
def _trace_built_in(
    step: Callable[..., None], arguments: tuple[Hashable, ...], array_specs: tuple[tuple[str, ArraySpec], ...]
) -> Trace:
    return build_program(partial(step, *arguments), dict(array_specs))


def _trace_user_rule(build_trace: Callable[[], Trace], inputs: RuleInputs) -> Trace:
    rule = inputs.spec.rule
    initial_state, trace = snapshot_external_state(rule), build_trace()
    before = snapshot_external_state(rule)  # a first call may fill a cache
    if before == initial_state and any(
        rule is known and trace.is_identical(t) for known, t in _VERIFIED_TRACES
    ):
        return trace
    try:
        verify_rule(inputs)
        if before != initial_state and not build_trace().is_identical(trace):
            raise RuleError(f"The rule's first call differs from its later calls. {ADVICE}")
    finally:  # a changed variable is the cause of any other error
        after = snapshot_external_state(rule)
        for name in before:
            if before[name] != after.get(name):
                raise RuleError(f"Running the rule changes {name}, which lies outside p. {ADVICE}")
    _VERIFIED_TRACES.append((rule, trace))
    return trace
