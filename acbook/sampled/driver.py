"""Execute a job in batches of runs, on several threads, in calls that are short enough to interrupt."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from acbook._arrays import get_array_module, move_array, to_host
from acbook._compiler.backends import get_executor_class
from acbook._compiler.backends.base import Executor
from acbook._compiler.ir.program import NamedArrays
from acbook.models.schedules import Schedule
from acbook.sampled.job import Job
from acbook.sampled.progress import Progress

MAX_STEPS_PER_CALL = 2**15
MAX_STEP_SIZE_TABLE_LENGTH = 2**17
MIN_THREADED_OPERATIONS = 1e7


def run_job(
    job: Job,
    arrays: NamedArrays,
    start: int,
    checkpoints: NDArray[np.int64],
    recorded_names: list[str],
    backend: str,
) -> NamedArrays:
    """Advance the per-run ``arrays`` in place, from step ``start`` to the last checkpoint.

    Return the history of each of ``recorded_names``, as ``[*grid, run, checkpoint, :]``.
    """
    executor_class, runs, steps = (
        get_executor_class(backend),
        math.prod(job.grid) * job.runs,
        int(checkpoints[-1]) - start,
    )
    arrays = {name: array.reshape(runs, -1) for name, array in arrays.items()}
    history = {
        name: executor_class.xp.empty((runs, len(checkpoints), arrays[name].shape[1]))
        for name in recorded_names
    }
    is_threaded = runs * steps * job.program.cost > MIN_THREADED_OPERATIONS
    thread_count = min(runs, executor_class.get_thread_count()) if is_threaded else 1
    # Every thread gets the same number of batches, so that they finish together.
    batches_per_thread = math.ceil(
        runs / (thread_count * executor_class.get_batch_size(job.program, runs, steps))
    )
    batch_size = math.ceil(runs / (thread_count * batches_per_thread))
    batches = [
        _advance_batch(
            job, executor_class, slice(first, first + batch_size), arrays, history, start, checkpoints
        )
        for first in range(0, runs, batch_size)
    ]
    _exhaust_batches(batches, thread_count)
    return {
        name: to_host(array).reshape(*job.grid, job.runs, *array.shape[1:]) for name, array in history.items()
    }


def _advance_batch(
    job: Job,
    executor_class: type[Executor],
    batch: slice,
    arrays: NamedArrays,
    history: NamedArrays,
    start: int,
    checkpoints: NDArray[np.int64],
) -> Iterator[float]:
    """Advance one batch of runs, and yield the completed fraction after each call of the kernel."""
    arrays = {name: array[batch] for name, array in arrays.items()}
    runs, end = len(next(iter(arrays.values()))), int(checkpoints[-1])
    schedules = _assign_schedule_columns(job, batch.start + np.arange(runs), arrays)
    column_count = max((math.prod(schedule.shape) for schedule in schedules.values()), default=1)
    affordable_steps = int(executor_class.operations_per_call // (runs * job.program.cost))
    steps_per_call = max(
        1, min(affordable_steps, MAX_STEPS_PER_CALL, MAX_STEP_SIZE_TABLE_LENGTH // column_count)
    )
    executor, recorded_count = executor_class(job.program, job.shared_arrays, arrays), 0
    for t in range(start, max(end, start + 1), steps_per_call):
        times = np.arange(t, min(t + steps_per_call, end), dtype=float)
        step_sizes = {name: schedule(times).T.ravel() for name, schedule in schedules.items()}
        reached = slice(recorded_count, int(np.searchsorted(checkpoints, t + len(times), side="right")))
        targets = {name: array[batch, reached] for name, array in history.items()}
        executor.advance(step_sizes, len(times), (checkpoints[reached] - t).tolist(), targets)
        recorded_count = reached.stop
        yield (t + len(times) - start) / max(end - start, 1)
    for name in job.initial_state:
        if (final := executor.read(name)) is not arrays[name]:
            arrays[name][...] = move_array(final, get_array_module(arrays[name]))


def _assign_schedule_columns(
    job: Job, run_indices: NDArray[np.int64], arrays: NamedArrays
) -> dict[str, Schedule]:
    """Return the schedules that fill a batch's step-size tables, and write each run's column to ``arrays``.

    In a sweep a table omits the scale, and has a column for each distinct exponent and offset.
    """
    schedules = {}
    for spec in filter(None, (job.step_spec.alpha, job.step_spec.beta)):
        schedule = job.schedules[spec.table.name]
        if spec.column and spec.column_count:
            grid_indices = run_indices // job.runs
            decays = [
                np.broadcast_to(x, job.grid).flat[grid_indices] for x in (schedule.exponent, schedule.offset)
            ]
            distinct, columns = np.unique(decays, axis=1, return_inverse=True)
            arrays[spec.column.name], arrays[spec.column_count.name][:] = columns[:, None], distinct.shape[1]
            schedule = Schedule(1, *distinct)
        elif spec.scale:
            schedule = Schedule(1, schedule.exponent, schedule.offset)
        schedules[spec.table.name] = schedule
    return schedules


def _exhaust_batches(batches: list[Iterator[float]], thread_count: int) -> None:
    """Run every batch to its end, and show the progress. An exception or an interrupt cancels the rest."""
    fractions, progress, cancellation = np.zeros(len(batches)), Progress(), threading.Event()

    def exhaust_batch(index: int) -> None:
        while not cancellation.is_set() and (fraction := next(batches[index], None)) is not None:
            fractions[index] = fraction
            if thread_count == 1:
                progress.show(fractions.mean())

    with ThreadPoolExecutor(thread_count) as pool:
        try:
            if thread_count == 1:
                for index in range(len(batches)):
                    exhaust_batch(index)
                return
            pending = {pool.submit(exhaust_batch, index) for index in range(len(batches))}
            while pending:
                finished, pending = wait(pending, 0.1, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                progress.show(fractions.mean())
        finally:
            cancellation.set()
            progress.clear()
