"""One step of one run: sample a transition, apply the rule to it, and advance to the next state.

It is traced once on symbolic values, so it may branch on the specs and never on a sampled value.
"""

from typing import NamedTuple

from acbook._compiler.ir.builder import ACTIVE_BUILDER
from acbook._compiler.ir.ops import Op
from acbook._compiler.rule.apply import apply_rule
from acbook._compiler.rule.spec import KernelSpec, get_array_name
from acbook._compiler.rule.stores import Target, accumulate_tangents, create_vanishing_step_size, store_values
from acbook._compiler.rule.transition import Sample, StatePolicy, TransitionFields
from acbook._compiler.tracing.loops import ArrayRef, get_step_index, materialise_list, select_entry
from acbook._compiler.tracing.scalar import Scalar, apply_op, get_zero, select, to_scalar
from acbook._compiler.tracing.vector import Value
from acbook.sampled.alias_tables import AliasTables
from acbook.sampled.rng import RandomStream, sample_categorical

STATE, STREAM = ArrayRef("state"), ArrayRef("stream")
#: In a measurement, how far theta and w would have moved at step sizes of 0.
JUMP = ArrayRef("jump")
#: The fields of a sample that a replay buffer stores only if the rule reads them.
EPISODE_FLAGS = "terminated", "truncated"


class StepSizeSpec(NamedTuple):
    """The step size is ``scale * table[t * column_count + column]``. Only a sweep has more than ``table``."""

    table: ArrayRef
    scale: ArrayRef | None = None
    column: ArrayRef | None = None
    column_count: ArrayRef | None = None


class TimeLimitSpec(NamedTuple):
    length: ArrayRef
    elapsed_steps: ArrayRef
    bootstraps: bool


class ReplaySpec(NamedTuple):
    """A ring buffer, with a column for each field of ``Sample`` that varies."""

    capacity: ArrayRef
    size: ArrayRef
    write_index: ArrayRef
    columns: tuple[tuple[str, ArrayRef], ...]


class StepSpec(NamedTuple):
    """The sampler's arrays; a number is entry 0 of its array. A disabled feature is ``None``."""

    sampling: str
    tables: AliasTables
    gamma: ArrayRef
    #: The rows of ``tables`` from which a new episode, and a new trajectory of the sampler, start.
    episode_start_row: ArrayRef
    reset_row: ArrayRef
    #: The first state and the number of states, if ``reset_row`` is uniform on consecutive states.
    reset_range: tuple[ArrayRef, ArrayRef] | None
    #: A draw at or above this restarts the trajectory.
    restart_threshold: ArrayRef | None
    time_limit: TimeLimitSpec | None
    behaviour: ArrayRef | None
    replay: ReplaySpec | None
    carry: ArrayRef | None
    gamma_t: ArrayRef | None
    #: ``None`` is a step size of 0.
    alpha: StepSizeSpec | None
    beta: StepSizeSpec | None
    box: tuple[ArrayRef, ArrayRef] | None


def get_tangent_array(name: str) -> ArrayRef:
    """Return the array in which a measurement sums the tangents of ``p.<name>``."""
    return ArrayRef(f"tangent.{name}")


def take_learning_step(spec: KernelSpec, sampler: StepSpec) -> None:
    """A step of ``simulate``."""
    arrays = {name: ArrayRef(get_array_name(name)) for name, _ in spec.variables}
    values = _take_step(spec, sampler, arrays, _load_step_size(sampler.alpha), _load_step_size(sampler.beta))
    store_values(
        {Target(arrays[name], sampler.box if name == "theta" else None): values[name] for name in arrays}
    )


def take_measurement_step(spec: KernelSpec, sampler: StepSpec) -> None:
    """A step of ``sample_updates``. The step sizes vanish, so only memory that ignores them changes."""
    arrays = {name: ArrayRef(get_array_name(name)) for name, _ in spec.variables}
    step_size = create_vanishing_step_size(1.0)
    values = _take_step(spec, sampler, arrays, step_size, step_size)
    for name, value in values.items():
        accumulate_tangents(
            value, arrays[name], get_tangent_array(name), JUMP if name in ("theta", "w") else None
        )
    store_values({Target(arrays[name]): values[name] for name, _ in spec.variables[2:]})


def _load_step_size(step_size: StepSizeSpec | None) -> Scalar:
    if step_size is None:
        return get_zero()
    index = get_step_index()
    if step_size.column and step_size.column_count:
        index = index * step_size.column_count[0] + step_size.column[0]
    return step_size.scale[0] * step_size.table[index] if step_size.scale else step_size.table[index]


def _take_step(
    spec: KernelSpec, sampler: StepSpec, arrays: dict[str, ArrayRef], alpha: Scalar, beta: Scalar
) -> dict[str, Value]:
    """Advance the sampler's own state, and return the new values of the rule's variables."""
    stream, accessed_names = RandomStream(STREAM[0]), ACTIVE_BUILDER.get().accessed_names
    policy, next_policy = StatePolicy(spec, arrays["theta"], STATE[0]), None
    current, resets = _sample_transition(spec, sampler, policy, stream)
    sample = current
    if replay := sampler.replay:
        write_index = replay.write_index[0]
        sample = _sample_replay(replay, current, stream)
        policy = StatePolicy(spec, arrays["theta"], sample.state)
    if spec.critic_kind != "state":
        next_policy = StatePolicy(spec, arrays["theta"], sample.next_state)
        weights, draw = next_policy.unnormalised_probabilities, stream.draw_integer()
        sample = sample._replace(next_action=to_scalar(sample_categorical(weights, spec.n_actions, draw)))
    values = apply_rule(spec, arrays, TransitionFields(spec, sample, policy, next_policy), alpha, beta)

    STREAM[0] = stream.state
    for name, column in replay.columns if replay else ():
        if name in EPISODE_FLAGS and name in accessed_names:
            column[write_index] = getattr(current, name)
    if sampler.gamma_t:
        sampler.gamma_t[0] = select(resets, 1.0, sampler.gamma_t[0] * sampler.gamma[0])
    if sampler.carry and "carry" in accessed_names:
        # Under restarts the factor gamma is the probability that the trajectory continues.
        sampler.carry[0] = select(resets, 0.0, 1.0 if sampler.restart_threshold else sampler.gamma[0])
    return values


def _sample_transition(
    spec: KernelSpec, sampler: StepSpec, policy: StatePolicy, stream: RandomStream
) -> tuple[Sample, Scalar]:
    """Sample a transition and advance ``STATE``. Also return whether a new trajectory starts after it."""
    tables, state, n_actions = sampler.tables, STATE[0], spec.n_actions
    weights, probabilities = policy.unnormalised_probabilities, policy.pi
    if behaviour := sampler.behaviour:
        weights = probabilities = materialise_list(n_actions, lambda b: behaviour[state * n_actions + b])
    action = to_scalar(sample_categorical(weights, n_actions, stream.draw_integer()))
    next_state, reward = tables.sample_outcome(state * n_actions + action, stream.draw_integer())
    terminated = tables.is_terminal[next_state] == 1 if tables.is_terminal else to_scalar(False)

    resets = ends_bootstrap = terminated
    if sampler.restart_threshold:
        resets = terminated | (stream.draw_integer() >= sampler.restart_threshold[0])
    elif sampler.sampling == "iid":
        resets = to_scalar(True)
    elif limit := sampler.time_limit:
        resets = terminated | (limit.elapsed_steps[0] + 1 >= limit.length[0])
        ends_bootstrap = terminated if limit.bootstraps else resets
        limit.elapsed_steps[0] = select(resets, 0, limit.elapsed_steps[0] + 1)
    truncated = resets & ~terminated
    successor = next_state
    if sampler.sampling != "unbroken" or tables.is_terminal:
        successor = select(resets, _sample_reset_state(sampler, stream.draw_integer()), next_state)
    STATE[0] = successor

    if spec.is_average_reward:  # the chain continues through a reset
        episode_start = successor
        if tables.is_terminal and sampler.sampling == "iid":
            episode_start = tables.sample_state(sampler.episode_start_row[0], stream.draw_integer())
        next_state = select(terminated, episode_start, next_state)
        ends_bootstrap = resets = to_scalar(False)
    if sampler.sampling == "bootstrap-after-restart":
        next_state = successor
    gamma, probability = select(ends_bootstrap, 0.0, sampler.gamma[0]), select_entry(probabilities, action)
    sample = Sample(state, action, reward, next_state, gamma, probability, terminated, truncated)
    carry, gamma_t = (array[0] if array else None for array in (sampler.carry, sampler.gamma_t))
    return sample._replace(carry=carry, gamma_t=gamma_t), resets


def _sample_reset_state(sampler: StepSpec, draw: Scalar) -> Scalar:
    if not sampler.reset_range:
        return sampler.tables.sample_state(sampler.reset_row[0], draw)
    first_state, state_count = sampler.reset_range  # the alias tables would give the same state
    return first_state[0] + (draw * state_count[0] >> 32)


def _sample_replay(replay: ReplaySpec, current: Sample, stream: RandomStream) -> Sample:
    """Overwrite the buffer's oldest sample with ``current``, and return one drawn uniformly."""
    write_index = replay.write_index[0]
    replay.write_index[0] = select(write_index + 1 < replay.capacity[0], write_index + 1, 0)
    replay.size[0] = size = apply_op(Op.MIN, replay.size[0] + 1, replay.capacity[0])
    read_index = (stream.draw_integer() * size) >> 32
    fields = {}
    for name, column in replay.columns:
        if name in EPISODE_FLAGS:  # stored after the rule is traced
            fields[name] = select(read_index == write_index, getattr(current, name), column[read_index])
        else:
            column[write_index] = getattr(current, name)
            fields[name] = column[read_index]
    return current._replace(**fields)
