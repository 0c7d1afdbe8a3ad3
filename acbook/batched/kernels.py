"""The two sequential loops of batched training, compiled for any backend: sampling, and a backward scan."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial

from acbook._compiler.backends import get_executor_class
from acbook._compiler.ir.builder import Trace, build_program
from acbook._compiler.ir.program import ArraySpec, NamedArrays, infer_array_specs
from acbook._compiler.tracing.loops import ArrayRef, get_step_index, materialise_list, select_entry
from acbook._compiler.tracing.scalar import select, to_scalar
from acbook.models.validation import Array
from acbook.sampled.alias_tables import AliasTables
from acbook.sampled.rng import RandomStream, sample_categorical

#: The arrays ``[environment, step]`` that ``take_environment_step`` writes, with their dtypes.
SAMPLE_DTYPES = {
    **dict.fromkeys(["states", "actions", "next_states", "episode_steps"], "int64"),
    **dict.fromkeys(["rewards", "action_probabilities"], "float64"),
}


@lru_cache(64)
def _trace_step(
    step: Callable[..., None], arguments: tuple[Hashable, ...], *specs: tuple[str, ArraySpec]
) -> Trace:
    return build_program(partial(step, *arguments), dict(specs))


def run_kernel(
    step: Callable[..., None],
    arguments: tuple[Hashable, ...],
    shared_arrays: NamedArrays,
    row_arrays: NamedArrays,
    steps: int,
    backend: str,
) -> NamedArrays:
    """Apply ``step(*arguments)`` ``steps`` times to each row, and return the updated ``row_arrays``."""
    trace = _trace_step(step, arguments, *infer_array_specs(shared_arrays, row_arrays).items())
    executor = get_executor_class(backend)(trace.program, shared_arrays | trace.constant_arrays, row_arrays)
    executor.advance({}, steps)
    return {name: executor.read(name) for name in row_arrays}


def take_environment_step(tables: AliasTables, n_actions: int) -> None:
    """Sample and record one transition of one environment, and reset it if the episode has ended."""
    state, elapsed, stream_state = ArrayRef("state"), ArrayRef("elapsed_steps"), ArrayRef("stream")
    stream, row = RandomStream(stream_state[0]), state[0] * n_actions
    policy = ArrayRef("probabilities", ArrayRef("policy_offset")[0] + row)
    probabilities = materialise_list(n_actions, policy.__getitem__)
    action = to_scalar(sample_categorical(probabilities, n_actions, stream.draw_integer()))
    next_state, reward = tables.sample_outcome(row + action, stream.draw_integer())
    sample = state[0], action, next_state, elapsed[0], reward, select_entry(probabilities, action)
    for name, value in zip(SAMPLE_DTYPES, sample, strict=True):
        ArrayRef(name)[get_step_index()] = value

    is_done = elapsed[0] + 1 >= ArrayRef("time_limit")[0]
    if tables.is_terminal:
        is_done |= tables.is_terminal[next_state] == 1
    initial_state = tables.sample_state(ArrayRef("start_row")[0], stream.draw_integer())
    state[0] = select(is_done, initial_state, next_state)
    elapsed[0] = select(is_done, 0, elapsed[0] + 1)
    stream_state[0] = stream.state


def _take_scan_step() -> None:
    index, total = ArrayRef("last_index")[0] - get_step_index(), ArrayRef("total")
    total[0] = ArrayRef("terms")[index] + ArrayRef("decays")[index] * total[0]
    ArrayRef("sums")[index] = total[0]


def compute_discounted_sums(terms: Array, decays: Array, backend: str) -> Array:
    """Return ``sums[t] = terms[t] + decays[t] * sums[t + 1]`` along the last axis, with 0 after its end."""
    xp, steps = get_executor_class(backend).xp, terms.shape[-1]
    rows = {"terms": terms.reshape(-1, steps), "decays": decays.reshape(-1, steps)}
    rows |= {"sums": xp.empty(rows["terms"].shape), "total": xp.zeros((terms.size // steps, 1))}
    shared = {"last_index": xp.asarray([steps - 1])}
    return run_kernel(_take_scan_step, (), shared, rows, steps, backend)["sums"].reshape(terms.shape)
