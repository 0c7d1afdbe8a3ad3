"""``sample_updates``: a Monte Carlo estimate of a rule's expected update at fixed parameters."""

from typing import NamedTuple, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from acbook._compiler.backends import Backend, select_backend
from acbook._compiler.errors import RuleError
from acbook._compiler.ir.program import NamedArrays
from acbook._compiler.rule.spec import RuleInputs, get_array_name
from acbook._compiler.step_expansion import validate_step_expansion
from acbook.models.choices import Critic, RuleChoices
from acbook.models.mdp import MDP
from acbook.models.method import Method
from acbook.models.policy import Softmax
from acbook.models.validation import Array, validate_integer
from acbook.sampled.driver import run_job
from acbook.sampled.job import Job
from acbook.sampled.step import JUMP, get_tangent_array, take_measurement_step


class MeanUpdates(NamedTuple):
    """Each run's average update direction: ``actor[run, K]`` and ``critic[run, m]``.

    With a ``rule``, ``critic`` continues with each memory that the step sizes move, as in ``MeanField``.
    """

    actor: Array
    critic: Array


def sample_updates(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    *,
    steps: int,
    runs: int,
    burn_in: int = 0,
    seed: int = 0,
    backend: Backend = "auto",
    critic: Critic = None,
    w: ArrayLike | None = None,
    **choices: Unpack[RuleChoices],
) -> MeanUpdates:
    """Estimate the mean fields: average the updates of :func:`simulate` per unit of vanishing step size.

    So ``theta``, ``w`` and the memory that the step sizes move stay fixed, while a trace evolves. The average
    is over ``steps`` steps, after ``burn_in`` steps in which the chain and the traces approach stationarity.

    :param w: the critic's weights. It is required, since the sampler cannot compute the fixed point.
    """
    if cast(dict[str, object], choices).pop("box", None) is not None:
        raise ValueError("box has no meaning in sample_updates, where theta is fixed.")
    runs, steps = validate_integer("runs", runs, 1), validate_integer("steps", steps, 1)
    times = validate_integer("burn_in", burn_in, 0) + np.array([0, steps])
    method = Method(mdp, policy, critic, runs, **choices)
    if w is None:
        raise ValueError(
            "sample_updates needs w, the critic's fixed weights. For the fixed point, which is the theory's "
            f"default, pass MeanField(...).fixed_point(theta). For 0, pass np.zeros({method.n_weights})."
        )
    job = Job(method, theta, w, runs, {})
    job.initial_state |= {
        get_tangent_array(variable.name).name: np.zeros(variable.size) for variable in job.spec.variables
    }
    job.initial_state[JUMP.name] = np.zeros(1)
    validate_step_expansion(RuleInputs(method, runs), separate_step_sizes=False)
    job.compile(take_measurement_step)
    memory_names = [
        name
        for name, _ in job.spec.variables[2:]
        if method.rule and get_tangent_array(name).name in job.program.arrays
    ]
    sum_names = [get_tangent_array(name).name for name in ("theta", "w", *memory_names)]
    arrays = job.allocate_per_run_arrays(seed, 3 * sum(len(job.initial_state[name]) for name in sum_names))
    scale = sum(abs(arrays[get_array_name(name)]).sum(axis=-1, keepdims=True) for name in ("theta", "w"))
    if memory_names:  # a momentum stays 0 under vanishing step sizes, so test one step from other values too
        perturbed = {name: array.copy() for name, array in arrays.items()}
        for name in memory_names:
            perturbed[get_array_name(name)] += scale + 1
        run_job(job, perturbed, 0, np.array([1]), [], "numpy")
        arrays[JUMP.name] += perturbed[JUMP.name]
        _require_fixed_memory(job, arrays, memory_names, scale + 1)
    sums = run_job(
        job, arrays, 0, times, sum_names, select_backend(backend, job.program, runs, int(times[-1]))
    )
    if not (arrays[JUMP.name] <= 1e-12 * times[-1] * scale).all():
        raise RuleError(
            "The rule changes theta or w even as alpha and beta tend to 0, so they cannot be held fixed. "
            "Make their updates proportional to a step size; for momentum, m = b * m + g and w += beta * m."
        )
    actor, *critic_parts = ((history[..., 1, :] - history[..., 0, :]) / steps for history in sums.values())
    return MeanUpdates(actor, np.concatenate(critic_parts, axis=-1))


def _require_fixed_memory(job: Job, arrays: NamedArrays, names: list[str], scale: Array | int) -> None:
    """Refuse a memory that holds a multiple of a step size, as momentum can. It would stay at 0."""
    drifting = set(names)
    for offset in (1e-6 * scale, -1e-6 * scale):  # a projection moves a memory on one side only
        before = arrays | {name: arrays[name] + offset for name in map(get_array_name, names)}
        after = {name: array.copy() for name, array in before.items()}
        run_job(job, after, 0, np.array([1]), [], "numpy")
        for name, key in zip(names, map(get_array_name, names), strict=True):
            if not np.any(abs(after[key] - before[key]) > 1e-12 * (scale + abs(before[key]))):
                drifting.discard(name)
    if drifting:
        raise RuleError(
            f"p.{min(drifting)} depends on a step size, and also changes as the step sizes tend to 0. Keep "
            "the step size out of it; for momentum, m = b * m + g and w += beta * m."
        )
