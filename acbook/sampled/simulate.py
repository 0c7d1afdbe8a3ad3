"""``simulate``, which runs an update rule on sampled transitions, and its result."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from acbook._arrays import get_array_module, move_array, to_host
from acbook._compiler.backends import Backend, get_executor_class, select_backend
from acbook._compiler.ir.program import NamedArrays
from acbook._compiler.rule.spec import get_array_name
from acbook.models.choices import Box, Critic, RuleChoices
from acbook.models.mdp import MDP
from acbook.models.method import Method
from acbook.models.policy import Softmax
from acbook.models.schedules import Schedule, validate_schedule
from acbook.models.validation import (
    DIVERGENCE_THRESHOLD,
    MAX_STEPS,
    Array,
    Mask,
    make_read_only,
    raise_on_invalid_entry,
    require_memory,
    to_finite_array,
    validate_integer,
)
from acbook.sampled.driver import run_job
from acbook.sampled.job import Job
from acbook.sampled.step import take_learning_step

DEFAULT_CHECKPOINT_COUNT = 100
DEFAULT_HISTORY_BYTES = 2**25  # the default number of checkpoints is reduced to fit


@dataclass(frozen=True)
class _Configuration:
    """The arguments of ``simulate`` that carry over to ``resume``."""

    mdp: MDP
    policy: Softmax
    theta: ArrayLike
    alpha: ArrayLike | Schedule
    beta: ArrayLike | Schedule
    runs: int
    seed: int
    backend: Backend
    critic: Critic
    w: ArrayLike | None
    box: Box
    choices: RuleChoices

    def copy_arrays(self) -> _Configuration:
        """Return a deep copy, since the caller may reuse its arrays before it resumes."""
        uncopied = self.mdp, self.policy, self.choices.get("rule")
        return copy.deepcopy(self, {id(value): value for value in uncopied})

    def apply_changes(self, changes: dict[str, Any]) -> _Configuration:
        if fixed := {"mdp", "policy", "runs", "seed"} & changes.keys():
            raise ValueError(f"{min(fixed)} cannot change in resume; call simulate again.")
        # w may end in the gain, so a new value of either replaces the initial value of both.
        if "gain" in changes:
            changes = {"w": None} | changes
        elif "w" in changes:
            changes = {"gain": None} | changes
        field_names = {entry.name for entry in fields(self)} - {"choices"}
        choices = {**self.choices, **{name: x for name, x in changes.items() if name not in field_names}}
        for name, previous in (
            ("memory", self.choices.get("memory")),
            ("constants", self.choices.get("constants")),
        ):
            if isinstance(changes.get(name), dict):
                choices[name] = {**(previous or {}), **changes[name]}
        arguments = {name: changes[name] for name in field_names & changes.keys()}
        return replace(self, choices=cast(RuleChoices, choices), **arguments)


class _RunState(NamedTuple):
    """The state of the runs after ``step`` steps. Arrays are ``[*grid, run, :]``, on the backend's device."""

    step: int
    grid: tuple[int, ...]
    #: By their names in a rule.
    variables: NamedArrays
    #: The sampler's own state, by array name.
    sampler_arrays: NamedArrays


@dataclass(frozen=True, repr=False, eq=False)
class Simulation:
    """What :func:`simulate` returns. In a sweep, the axes of the grid come in front of ``run``."""

    #: The actor's parameters, ``[run, checkpoint, K]``.
    theta: Array
    #: The critic's weights, ``[run, checkpoint, m]``.
    w: Array
    #: The number of steps taken at each checkpoint. The last is the final step.
    t: NDArray[np.int64]
    #: Under average reward, the estimate of the gain, ``[run, checkpoint]``.
    gain: Array | None
    #: A rule's memory by name: ``[run, checkpoint, :]`` for a vector, and ``[run, checkpoint]`` for a number.
    memory: dict[str, Array]
    #: ``[run]``: whether anything ended as NaN, or ``theta``, ``w`` or the gain beyond 1e100.
    diverged: Mask
    #: The backend that ran.
    backend: str
    _configuration: _Configuration = field(repr=False)
    _state: _RunState = field(repr=False)

    def __repr__(self) -> str:
        *grid, runs = self.diverged.shape
        sweep = f" at each of {' x '.join(map(str, grid))} settings" if grid else ""
        diverged = f", {self.diverged.sum()} diverged" if self.diverged.any() else ""
        return f"<Simulation: {runs} runs{sweep} to step {self.t[-1]:,}{diverged}>"

    def resume(self, steps: int, checkpoints: ArrayLike | None = None, **changes: Any) -> Simulation:
        """Take ``steps`` more steps, as if the runs had never stopped. This result is not modified.

        ``changes`` replace arguments of the first call: for instance ``state_weights`` or ``critic``,
        recomputed for the current ``theta``, or ``w`` itself. ``memory`` and ``constants`` change only the
        names that they list. Listed ``checkpoints`` count from step 0.
        """
        configuration = self._configuration.apply_changes(changes).copy_arrays()
        replaced_names = {*changes.keys() & {"theta", "w", "gain"}, *(changes.get("memory") or ())}
        variables = {name: x for name, x in self._state.variables.items() if name not in replaced_names}
        return _run_simulation(configuration, steps, checkpoints, self._state._replace(variables=variables))

    def to_arrays(self) -> NamedArrays:
        """Return the results for ``np.savez(path, **arrays)``. A memory ``u`` has the key ``"memory.u"``."""
        arrays: NamedArrays = {"theta": self.theta, "w": self.w, "t": self.t, "diverged": self.diverged}
        if self.gain is not None:
            arrays["gain"] = self.gain
        return arrays | {f"memory.{name}": array for name, array in self.memory.items()}


def _resolve_checkpoints(
    checkpoints: ArrayLike | None, start: int, steps: int, checkpoint_bytes: int
) -> NDArray[np.int64]:
    end = start + steps
    if checkpoints is None:
        count = min(DEFAULT_CHECKPOINT_COUNT, DEFAULT_HISTORY_BYTES // checkpoint_bytes - 1)
        times = np.linspace(start, end, count + 1) if count > 0 else np.empty(0)
    elif np.ndim(checkpoints) == 0:
        count = min(validate_integer("checkpoints", checkpoints, 1), max(steps, 1))
        require_memory(f"{count:,} checkpoints", count * checkpoint_bytes)
        times = np.linspace(start, end, count + 1)[1:]
    else:
        times = to_finite_array("checkpoints", checkpoints, (None,))
        is_invalid = (times % 1 != 0) | (np.diff(times, prepend=start) < 0) | (times > end)
        requirement = f"checkpoints must be non-decreasing integers from {start:,} to {end:,}"
        raise_on_invalid_entry("checkpoints", times, is_invalid, requirement)
    return np.union1d(np.rint(times).astype(np.int64), [end])


def _split_state(job: Job, arrays: NamedArrays) -> tuple[NamedArrays, NamedArrays]:
    """Return the rule's variables and the sampler's arrays, as in ``_RunState``."""
    sampler_arrays = {name: arrays[name] for name in job.initial_state}
    variables = {name: sampler_arrays.pop(get_array_name(name)) for name, _ in job.spec.variables}
    return variables, sampler_arrays


def _restore_state(job: Job, arrays: NamedArrays, previous: _RunState) -> None:
    """Copy ``previous`` into ``arrays``. Memory and ``carry`` may be added or dropped; nothing else may."""
    variables, sampler_arrays = _split_state(job, arrays)
    incompatible_names = (sampler_arrays.keys() ^ previous.sampler_arrays.keys()) - {"carry"}
    for targets, sources in (variables, previous.variables), (sampler_arrays, previous.sampler_arrays):
        for name in targets.keys() & sources.keys():
            if targets[name].shape[-1] == sources[name].shape[-1]:
                targets[name][...] = move_array(sources[name], get_array_module(targets[name]))
            else:
                incompatible_names.add(name)
    if incompatible_names:
        raise ValueError(
            f"These changes alter a run's state ({min(incompatible_names)}); call simulate again."
        )


def _find_diverged_runs(array: Array, is_bounded: bool) -> Mask:
    """Test each run for NaN and, if ``is_bounded``, for a magnitude past the threshold."""
    if array.min() > -DIVERGENCE_THRESHOLD and array.max() < DIVERGENCE_THRESHOLD:  # needs no temporary
        return np.zeros(array.shape[:-1], bool)
    return to_host((~(abs(array) < DIVERGENCE_THRESHOLD) if is_bounded else np.isnan(array)).any(axis=-1))


def _run_simulation(
    configuration: _Configuration, steps: int, checkpoints: ArrayLike | None, previous: _RunState | None
) -> Simulation:
    start, grid = (previous.step, previous.grid) if previous else (0, ())
    schedules = {
        "alpha": validate_schedule("alpha", configuration.alpha),
        "beta": validate_schedule("beta", configuration.beta),
    }
    runs = validate_integer("runs", configuration.runs, 1)
    steps = validate_integer("steps", steps, 0, MAX_STEPS - start)
    method = Method(
        configuration.mdp, configuration.policy, configuration.critic, runs, **configuration.choices
    )
    job = Job(method, configuration.theta, configuration.w, runs, schedules, configuration.box, grid)
    job.compile(take_learning_step)

    parameter_names = ("theta", "w", "gain") if job.spec.is_average_reward else ("theta", "w")
    recorded = [
        variable for variable in job.spec.variables if method.rule or variable.name in parameter_names
    ]
    checkpoint_size, total_runs = sum(variable.size for variable in recorded), math.prod(job.grid) * runs
    times = _resolve_checkpoints(checkpoints, start, steps, 8 * total_runs * checkpoint_size)
    history_size = len(times) * checkpoint_size
    byte_count = 8 * total_runs * (history_size + sum(x.shape[-1] for x in job.initial_state.values()))
    # Counting from step 0 lets many short resumptions reach a compiled backend.
    backend = select_backend(configuration.backend, job.program, total_runs, start + steps, byte_count)
    xp = get_executor_class(backend).xp
    arrays = job.allocate_per_run_arrays(configuration.seed, history_size, xp)
    variables, sampler_arrays = _split_state(job, arrays)
    if previous:
        if (
            "w" not in previous.variables
            and configuration.w is not None
            and method.validate_weights(configuration.w)[1] is not None
        ):
            previous.variables.pop("gain", None)  # the new w ends in a new gain
        _restore_state(job, arrays, previous)
    if job.step_spec.box:  # a step projects only the entries that it changes
        low, high = (xp.asarray(job.shared_arrays[bound.name]) for bound in job.step_spec.box)
        theta = variables["theta"]
        if (is_outside := (theta < low) | (theta > high)).any():
            raise_on_invalid_entry("theta", to_host(theta), to_host(is_outside), "that is outside box")

    history = run_job(job, arrays, start, times, [get_array_name(name) for name, _ in recorded], backend)
    results = {
        name: array if length else array[..., 0]
        for (name, length), array in zip(recorded, history.values(), strict=True)
    }
    return Simulation(
        theta=results.pop("theta"),
        w=results.pop("w"),
        t=make_read_only(times),
        gain=results["gain"] if job.spec.is_average_reward else None,
        memory=results if method.rule else {},
        diverged=np.any(
            [_find_diverged_runs(variables[name], name in parameter_names) for name, _ in recorded], axis=0
        ),
        backend=backend,
        _configuration=configuration,
        _state=_RunState(start + steps, job.grid, variables, sampler_arrays),
    )


def simulate(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    *,
    alpha: ArrayLike | Schedule,
    beta: ArrayLike | Schedule,
    steps: int,
    runs: int = 1,
    seed: int = 0,
    backend: Backend = "auto",
    checkpoints: ArrayLike | None = None,
    critic: Critic = None,
    w: ArrayLike | None = None,
    box: Box = None,
    **choices: Unpack[RuleChoices],
) -> Simulation:
    """Run an update rule in ``runs`` independent runs; by default :func:`acbook.rules.td`.

    A run's trajectory depends on ``seed`` and its own index, and on the backend only through rounding.
    Arrays in ``alpha``, ``beta`` and ``constants`` broadcast to a grid, and each of its points is run.

    :param theta: the actor's initial parameters, ``[K]`` or ``[runs, K]``.
    :param alpha: the actor's step size, a number or a :class:`Schedule`. 0 freezes the actor.
    :param beta: the critic's step size, likewise.
    :param backend: ``"numpy"``, ``"numba"``, ``"cupy"``, or ``"auto"`` for the fastest that works.
    :param checkpoints: how many to record, evenly spaced, or a list of steps. The final step is always
        recorded. By default the start and 100 more, or as many as fit in 32 MiB.
    :param critic: ``None`` for tabular TD, features ``phi[S, m]`` or ``phi[runs, S, m]`` for linear TD,
        :class:`Sarsa` or :class:`Compatible`.
    :param w: the critic's initial weights, ``[m]`` or ``[runs, m]``; by default 0.
    :param box: ``(low, high)``, onto which ``theta`` is projected after each step.
    :param choices: the keywords of :class:`Choices` and :class:`RuleChoices`.
    """
    configuration = _Configuration(
        mdp, policy, theta, alpha, beta, runs, seed, backend, critic, w, box, choices
    )
    return _run_simulation(configuration.copy_arrays(), steps, checkpoints, None)
