"""Lay out a method, its initial values and its step sizes as the arrays that a step reads."""

import math
from collections.abc import Callable, Mapping
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from acbook._compiler.ir.program import INVARIANT, ArraySpec, NamedArrays, infer_array_specs
from acbook._compiler.rule.spec import KernelSpec, RuleInputs, get_array_name
from acbook._compiler.rule.trace import trace_step
from acbook._compiler.tracing.loops import ArrayRef
from acbook.models.choices import Box
from acbook.models.method import Method, validate_box
from acbook.models.schedules import Schedule
from acbook.models.validation import MAX_STEPS, Array, require_memory
from acbook.sampled.alias_tables import get_alias_tables
from acbook.sampled.rng import DRAW_RANGE, RandomStream, create_stream_states
from acbook.sampled.step import (
    EPISODE_FLAGS,
    STATE,
    STREAM,
    ReplaySpec,
    StepSizeSpec,
    StepSpec,
    TimeLimitSpec,
)

#: Runs whose buffers lie a power of 2 apart would compete for one cache set.
BUFFER_PADDING = 8


class Job:
    """``runs`` runs at each point of a ``grid``, and the ``program`` that ``compile`` traces for them.

    ``shared_arrays`` are flat. ``per_run_inputs``, which are read-only, and ``initial_state``, which a run
    carries from step to step, broadcast to ``[*grid, run, :]``. ``spec`` and ``step_spec`` name them.
    """

    def __init__(
        self,
        method: Method,
        theta: ArrayLike,
        w: ArrayLike | None,
        runs: int,
        schedules: Mapping[str, Schedule],
        box: Box = None,
        previous_grid: tuple[int, ...] = (),
    ) -> None:
        _validate_sampling(method)
        self._inputs = inputs = RuleInputs(method, runs)
        self.method, self.spec, self.runs = method, inputs.spec, runs
        #: The schedules that are not identically 0, by the name of their table of step sizes.
        self.schedules = {name: schedule for name, schedule in schedules.items() if np.any(schedule.scale)}
        self.shared_arrays: NamedArrays = {name: x for name, x in inputs.arrays.items() if x.ndim == 1}
        self.per_run_inputs: NamedArrays = {name: x for name, x in inputs.arrays.items() if x.ndim == 2}
        self.initial_state: NamedArrays = {}
        self._tables = get_alias_tables(
            method.mdp, method.initial_distribution if method.sampling == "iid" else None
        )
        self._reset_row = method.mdp.R.size + (method.sampling == "iid")
        self.step_spec = self._create_step_spec(box)
        constants = {get_array_name(name): value for name, value in inputs.constants.items()}
        self.grid = _broadcast_grid(previous_grid, {**schedules, **constants})
        for name, value in constants.items():
            (self._add_swept if value.ndim else self._add_shared_array)(name, value)
        self._add_variables(theta, w)

    def _add_shared_array(self, name: str, value: ArrayLike) -> ArrayRef:
        self.shared_arrays[name] = np.atleast_1d(value)
        return ArrayRef(name)

    def _add_swept(self, name: str, value: ArrayLike) -> ArrayRef:
        """Add a number that depends on the point of the grid."""
        self.per_run_inputs[name] = np.asarray(value)[..., None, None]
        return ArrayRef(name)

    def _add_state(self, name: str, value: ArrayLike) -> ArrayRef:
        self.initial_state[name] = np.atleast_1d(value)
        return ArrayRef(name)

    def _add_variables(self, theta: ArrayLike, w: ArrayLike | None) -> None:
        method = self.method
        w, gain = method.validate_weights(np.zeros(method.n_weights) if w is None else w)
        values = {"theta": method.policy.parameters(method.mdp, theta), "w": w, **self._inputs.memory}
        if gain is not None:
            values["gain"] = gain[..., None]
        for name, value in values.items():
            if value.shape[:-1] not in ((), (self.runs,), (*self.grid, self.runs)):
                n = value.shape[-1]
                swept = f", or {(*self.grid, self.runs, n)} by setting and run" if self.grid else ""
                raise ValueError(
                    f"{name} must have shape {(n,)}, or {(self.runs, n)} by run{swept}; got {value.shape}."
                )
            self._add_state(get_array_name(name), value)

    def _create_step_spec(self, box: Box) -> StepSpec:
        method, episodes, share = self.method, self.method.episodes, self._add_shared_array
        self._add_state(STATE.name, 0)
        self._add_state(STREAM.name, np.uint64(0))
        reset_range = self._tables.find_uniform_range(self._reset_row)
        restarts = method.sampling in ("restart", "bootstrap-after-restart")
        has_time_order = method.sampling != "iid" and not method.replay
        bounds = None if box is None else validate_box(box, method.policy.n_params)
        time_limit = None
        if episodes:
            time_limit = TimeLimitSpec(
                share("time_limit", int(episodes.length or MAX_STEPS)),
                self._add_state("elapsed_steps", 0),
                episodes.bootstrap,
            )
        return StepSpec(
            sampling=method.sampling,
            tables=self._tables.convert_arrays(share),
            gamma=share("gamma", method.gamma),
            episode_start_row=share("episode_start_row", method.mdp.R.size),
            reset_row=share("reset_row", self._reset_row),
            reset_range=reset_range
            and (share("reset_first", reset_range[0]), share("reset_count", reset_range[1])),
            restart_threshold=share("restart_threshold", round(method.gamma * DRAW_RANGE))
            if restarts
            else None,
            time_limit=time_limit,
            behaviour=None if method.behaviour is None else share("behaviour", method.behaviour.ravel()),
            replay=self._create_replay_spec(method.replay) if method.replay else None,
            carry=self._add_state("carry", 0.0) if has_time_order else None,
            gamma_t=self._add_state("gamma_t", 1.0) if episodes and episodes.discounted else None,
            alpha=self._create_step_size_spec("alpha"),
            beta=self._create_step_size_spec("beta"),
            box=bounds and (share("low", bounds[0]), share("high", bounds[1])),
        )

    def _create_replay_spec(self, capacity: int) -> ReplaySpec:
        method = self.method
        fields = {"state": 0, "action": 0, "reward": 0.0, "next_state": 0} | dict.fromkeys(EPISODE_FLAGS, 0)
        if method.mdp.is_terminal.any() or (method.episodes and not method.episodes.bootstrap):
            fields["gamma"] = 0.0
        if method.uses_importance_ratios:
            fields["action_probability"] = 0.0
        columns = tuple(
            (name, self._add_state(f"buffer.{name}", np.broadcast_to(zero, capacity + BUFFER_PADDING)))
            for name, zero in fields.items()
        )
        size, write_index = self._add_state("buffer_size", 0), self._add_state("write_index", 0)
        return ReplaySpec(self._add_shared_array("capacity", capacity), size, write_index, columns)

    def _create_step_size_spec(self, name: str) -> StepSizeSpec | None:
        """The driver supplies the table, and fills in the column and the column count."""
        if (schedule := self.schedules.get(name)) is None:
            return None
        scale = self._add_swept(f"{name}_scale", schedule.scale) if schedule.shape else None
        if not (np.ndim(schedule.exponent) or np.ndim(schedule.offset)):
            return StepSizeSpec(ArrayRef(name), scale)
        column, column_count = (
            self._add_swept(f"{name}_column", 0),
            self._add_swept(f"{name}_column_count", 0),
        )
        return StepSizeSpec(ArrayRef(name), scale, column, column_count)

    def compile(self, step: Callable[[KernelSpec, StepSpec], None]) -> None:
        """Trace ``step`` into ``program``."""
        specs = infer_array_specs(self.shared_arrays, self.per_run_inputs | self.initial_state)
        specs |= dict.fromkeys(self.schedules, ArraySpec("float64", INVARIANT))
        for variable in self.spec.variables:  # unlike a replay buffer's, these lengths rarely change
            name = get_array_name(variable.name)
            specs[name] = specs[name]._replace(static_length=variable.size)
        self.program, constant_arrays, _ = trace_step(step, self._inputs, specs, self.step_spec)
        self.shared_arrays |= constant_arrays
        for name, column in self.step_spec.replay.columns if self.step_spec.replay else ():
            if name in EPISODE_FLAGS and column.name not in self.program.arrays:
                del self.initial_state[column.name]

    def allocate_per_run_arrays(self, seed: int, history_size: int, xp: ModuleType = np) -> NamedArrays:
        """Return each array as ``[*grid, run, :]``. A run's checkpoints hold ``history_size`` numbers."""
        initial, run_count = self.per_run_inputs | self.initial_state, math.prod(self.grid) * self.runs
        run_size = sum(x.shape[-1] for x in initial.values()) + history_size + 8
        description = f"{run_count:,} runs, with {history_size:,} numbers of checkpoints each,"
        require_memory(description, 8 * run_count * run_size)
        stream = RandomStream(create_stream_states(seed, self.runs))
        states = self._tables.sample_state(self._reset_row, stream.draw_integer())
        initial |= {STATE.name: states.astype(np.int64)[:, None], STREAM.name: stream.state[:, None]}
        arrays = {
            name: xp.zeros((*self.grid, self.runs, x.shape[-1]), x.dtype) for name, x in initial.items()
        }
        for name, x in initial.items():
            if x.any():  # zero pages, such as a buffer's, are not committed until a thread writes them
                arrays[name][...] = xp.asarray(x)
        return arrays


def _broadcast_grid(
    previous_grid: tuple[int, ...], settings: Mapping[str, Schedule | Array]
) -> tuple[int, ...]:
    shapes = {"the previous runs": previous_grid} | {name: x.shape for name, x in settings.items()}
    try:
        grid = np.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"These do not broadcast to one grid: {listing}. Add axes, as in a[:, None]."
        ) from None
    if 0 in grid:
        raise ValueError(f"The sweep is empty: its grid has shape {grid}.")
    return grid


def _validate_sampling(method: Method) -> None:
    if method.correction == "ratios" and not method.is_off_policy:
        raise ValueError("correction='ratios' needs behaviour or replay: on policy every ratio is 1.")
    if method.correction == "emphatic" and (method.replay or method.sampling == "iid"):
        raise ValueError(
            "The follow-on trace needs time order, which independent states and replay do not have. "
            "Pass the exact weights from update_weights as state_weights."
        )
