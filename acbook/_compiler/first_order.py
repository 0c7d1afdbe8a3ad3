"""A rule's update on listed transitions, to first order in the step sizes, and its exact derivatives."""

from functools import cached_property

import numpy as np

from acbook._compiler.backends import get_executor_class, probe_backend
from acbook._compiler.ir.builder import Trace
from acbook._compiler.ir.program import NamedArrays, infer_array_specs
from acbook._compiler.jvp import TIES, differentiate_program, get_tangent_name
from acbook._compiler.rule.apply import apply_rule
from acbook._compiler.rule.spec import KernelSpec, RuleInputs, get_array_name
from acbook._compiler.rule.stores import accumulate_tangents, create_vanishing_step_size
from acbook._compiler.rule.trace import trace_step
from acbook._compiler.step_expansion import TRANSITION_ARRAYS, load_transition, validate_step_expansion
from acbook._compiler.term_analysis import BRANCH, HIGHER_ORDER, analyse_terms
from acbook._compiler.tracing.loops import ArrayRef, Index
from acbook._compiler.tracing.scalar import Scalar
from acbook.models.method import Method
from acbook.models.validation import Array, NoAnswer, require_memory

MAX_LANES = 2**16  # (point, transition) pairs in one kernel call
_LANE_ARRAYS = dict.fromkeys(("transition", "point", "row"), np.zeros(1, np.int64)) | {"weight": np.zeros(1)}


class _WeightedArray(ArrayRef):
    def accumulate(self, index: Index, value: Scalar) -> None:
        super().accumulate(index, ArrayRef("weight")[0] * value)


def _emit_update(spec: KernelSpec) -> None:
    """Each lane applies one transition at one point, and adds its weighted update to a row of the result."""
    transition, point, row = (ArrayRef(name)[0] for name in ("transition", "point", "row"))
    arrays = {x.name: ArrayRef(f"value.{x.name}", point * x.size) for x in spec.variables}
    step_size = create_vanishing_step_size(1.0)
    fields = load_transition(spec, arrays["theta"], transition, has_carry=False)
    values = apply_rule(spec, arrays, fields, step_size, step_size)
    for k, x in enumerate(spec.variables):
        updates = _WeightedArray(f"update.{x.name}", row * x.size)
        accumulate_tangents(values[x.name], arrays[x.name], updates, ArrayRef("jumps", k))


class FirstOrderRule:
    """A point is theta, then ``w``, then each memory that the rule updates. Other memory is constant."""

    #: The columns of ``TRANSITION_ARRAYS``. The caller sets them, given ``accessed_fields``.
    transitions: NamedArrays

    def __init__(self, method: Method) -> None:
        inputs = RuleInputs(method)
        if swept := [name for name, x in inputs.constants.items() if x.ndim]:
            raise ValueError(f"constants[{swept[0]!r}] must be one number here. Build a MeanField for each.")
        self._sizes = {x.name: x.size for x in inputs.spec.variables}
        self._shared = inputs.arrays | {get_array_name(name): x for name, x in inputs.constants.items()}
        names = "jumps", *(f"{kind}.{name}" for kind in ("value", "update") for name in self._sizes)
        shared = self._shared | TRANSITION_ARRAYS | dict.fromkeys(names, np.zeros(1))
        validate_step_expansion(inputs, separate_step_sizes=True)
        self._trace = trace_step(_emit_update, inputs, infer_array_specs(shared, _LANE_ARRAYS))
        self.accessed_fields, self._initial_memory = self._trace.accessed_names, inputs.memory
        #: The initial value of each memory that is part of a point. The gain always is.
        self.memory = {
            name: x
            for name, x in inputs.memory.items()
            if f"update.{name}" in self._trace.program.arrays or (method.average and name == "gain")
        }
        self._names = "theta", "w", *self.memory
        ends = np.cumsum([self._sizes[name] for name in self._names]).tolist()
        self.slices = {
            name: slice(end - self._sizes[name], end) for name, end in zip(self._names, ends, strict=True)
        }

    @cached_property
    def has_affine_critic(self) -> bool:
        """Whether the program shows that the critic's update is affine in ``w`` and the memory."""
        terms = analyse_terms(self._trace.program, {f"value.{name}": "z" for name in self._names[1:]})
        return not any(
            {BRANCH, HIGHER_ORDER} & terms.get(f"update.{name}", set()) for name in self._names[1:]
        )

    def _build_jvp(self, names: tuple[str, ...], *outputs: str) -> Trace:
        inputs, updates = ([f"{kind}.{name}" for name in names] for kind in ("value", "update"))
        return differentiate_program(self._trace, inputs, [*updates, *outputs])

    @cached_property
    def _jvp(self) -> Trace:
        return self._build_jvp(self._names, "jumps")

    @cached_property
    def _critic_jvp(self) -> Trace:
        return self._build_jvp(self._names[1:])

    def sum_updates(self, points: Array, weights: Array) -> Array:
        """``sum_i weights[k, i] update_i(points[k])``, as ``[k, :]``. The first axes broadcast."""
        return self._run_batches(self._trace, points, weights, points)

    def sum_derivatives(
        self, point: Array, weights: Array, directions: Array, critic_only: bool = False
    ) -> Array:
        """Its derivative along ``directions[k]``. With ``critic_only``, entries for theta are 0 in both."""
        return self._run_batches(
            self._critic_jvp if critic_only else self._jvp, point[None], weights, directions
        )

    def compute_updates(self, point: Array) -> Array:
        """The update ``[transition, :]`` that each transition causes."""
        count = len(self.transitions["transition.state"])
        require_memory("The updates of all transitions", 40 * count * len(point))
        return self._run_kernel(
            self._trace, point[None], np.ones((1, count)), point[None], by_transition=True
        )[0]

    def has_ties(self, point: Array, offsets: Array) -> bool:
        """Whether a move by one of ``offsets[k]``, or by its negative, can change a branch condition."""
        weights = np.ones((1, len(self.transitions["transition.state"])))
        return any(self._run_kernel(self._jvp, point[None], weights, offset[None])[1] for offset in offsets)

    def _compute_magnitude(self, arrays: NamedArrays, name: str) -> float:
        """The scale of the rounding errors in a variable, which arise as in ``r + (1 - beta) (mean - r)``."""
        sources = ["value.theta"] if name == "theta" else [f"value.{name}", "transition.reward"]
        return sum(abs(arrays[source]).mean() for source in sources) * len(arrays[f"value.{name}"])

    def _run_batches(self, trace: Trace, *arrays: Array) -> Array:
        count = max(map(len, arrays)) * all(map(len, arrays))
        points, weights, directions = (np.broadcast_to(x, (count, x.shape[1])) for x in arrays)
        size = max(1, MAX_LANES // max(weights.shape[1], sum(self._sizes.values())))
        result = np.empty(points.shape)
        for batch in (slice(first, first + size) for first in range(0, count, size)):
            result[batch] = self._run_kernel(trace, points[batch], weights[batch], directions[batch])[0]
        return result

    def _run_kernel(
        self, trace: Trace, points: Array, weights: Array, directions: Array, by_transition: bool = False
    ) -> tuple[Array, bool]:
        """The updates, or their tangents if ``trace`` is a JVP, and whether a branch condition is tied."""
        point_count, transition_count = weights.shape
        point = np.arange(point_count).repeat(transition_count)[:, None]
        transition = np.tile(np.arange(transition_count), point_count)[:, None]
        lanes = {"transition": transition, "point": point, "row": transition if by_transition else point}
        row_count = transition_count if by_transition else point_count
        arrays = self._shared | self.transitions | trace.constant_arrays
        arrays |= {name: np.zeros(len(self._sizes)) for name in ("jumps", get_tangent_name("jumps"))}
        arrays[TIES] = np.zeros(trace.program.cost)
        for name, size in self._sizes.items():
            if index := self.slices.get(name):
                arrays[f"value.{name}"] = points[:, index].flatten()
                arrays[get_tangent_name(f"value.{name}")] = directions[:, index].flatten()
                arrays[f"update.{name}"] = arrays[get_tangent_name(f"update.{name}")] = np.zeros(
                    row_count * size
                )
            else:
                arrays[f"value.{name}"] = np.tile(self._initial_memory[name], point_count)
        executor = get_executor_class("numpy" if probe_backend("numba") else "numba")
        executor(trace.program, arrays, lanes | {"weight": weights.flatten()[:, None]}).advance({}, 1)
        for name, jump in zip(self._sizes, arrays["jumps"], strict=True):
            if jump and jump > 1e-12 * transition_count * self._compute_magnitude(arrays, name):
                raise NoAnswer(
                    f"p.{name} moves by an amount that does not shrink with the step sizes, as a trace, a "
                    "counter or Adam's moments do, so the rule has no mean field. Give it a rate "
                    "proportional to beta, or use sample_updates. If a projection is the cause, omit it."
                )
        return np.hstack([arrays[f"update.{name}"].reshape(row_count, -1) for name in self._names]), bool(
            arrays[TIES].any()
        )
