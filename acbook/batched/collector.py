"""``RolloutCollector``: parallel environments that reset themselves."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from acbook import limits
from acbook._arrays import get_array_module
from acbook._compiler.backends import Backend, get_executor_class, select_array_backend
from acbook._compiler.ir.program import NamedArrays
from acbook._compiler.tracing.loops import ArrayRef
from acbook.batched.kernels import SAMPLE_DTYPES, run_kernel, take_environment_step
from acbook.batched.samples import GroupBatch, RolloutBatch
from acbook.batched.tables import validate_probabilities
from acbook.models.mdp import MDP, require_mdp
from acbook.models.validation import MAX_STEPS, Array, NoAnswer, require_memory, validate_integer
from acbook.sampled.alias_tables import get_alias_tables
from acbook.sampled.rng import RandomStream, create_stream_states, spawn_stream_states

BYTES_PER_SAMPLE = 128  # its fields, and the temporaries of an advantage estimator


class RolloutCollector:
    """Samples batches from ``envs`` environments in each of ``runs`` independent runs.

    An environment starts from ``mdp.start``, resets when its episode ends, and continues from one call of
    :meth:`collect` to the next. A run's samples depend only on ``seed``, its index and its own policies.

    :param time_limit: truncates episodes at this many steps.
    :param backend: as for :func:`simulate`. ``"auto"`` uses the GPU if the first policy is a CuPy array.
    """

    def __init__(
        self,
        mdp: MDP,
        runs: int = 1,
        envs: int = 1,
        time_limit: int | None = None,
        seed: int = 0,
        backend: Backend = "auto",
    ) -> None:
        self.mdp = require_mdp(mdp)
        self.runs, self.envs = validate_integer("runs", runs, 1), validate_integer("envs", envs, 1)
        self.time_limit = None if time_limit is None else validate_integer("time_limit", time_limit, 1)
        self.backend = backend if backend == "auto" else select_array_backend(backend, np)
        self._require_memory(self.envs, 1)
        self._tables, self._seeds = get_alias_tables(mdp), create_stream_states(seed, self.runs)
        self._shared_arrays: NamedArrays = {
            "time_limit": np.array([self.time_limit or MAX_STEPS]),
            "start_row": np.array([mdp.R.size]),
        }
        self._table_refs = self._tables.convert_arrays(self._add_shared_array)
        self._environments = self._create_environments(1)

    def collect(self, probabilities: ArrayLike, steps: int) -> RolloutBatch:
        """Take ``steps`` steps in every environment, with the policy ``[S, A]`` or ``[run, S, A]``."""
        steps = validate_integer("steps", steps, 1)
        self._require_memory(self.envs, steps)
        pi, has_diverged = self._prepare_policy(probabilities)
        samples, self._environments = self._sample_transitions(pi, has_diverged, self._environments, steps)
        return RolloutBatch(self.mdp, pi, **samples, backend=self.backend, _shuffle_seeds=self._draw_seeds())

    def collect_groups(self, probabilities: ArrayLike, group_size: int) -> GroupBatch:
        """In each run, sample ``envs`` groups of ``group_size`` episodes that share an initial state."""
        group_size = validate_integer("group_size", group_size, 1)
        self._require_memory(self.envs * group_size, 1)
        if self.time_limit is None and not self.mdp.is_terminal.any():
            raise ValueError("collect_groups needs complete episodes: give terminal states or a time_limit.")
        pi, has_diverged = self._prepare_policy(probabilities)
        xp, environments = get_array_module(pi), self._create_environments(group_size)
        chunks, steps = [], 0
        while int(environments["elapsed_steps"].max()) == steps:  # a first episode is still running
            if steps >= limits.MAX_RETURN_STEPS:
                raise NoAnswer(
                    f"An episode has not ended after {steps:,} steps (acbook.limits.MAX_RETURN_STEPS). "
                    "Give the collector a shorter time_limit."
                )
            chunk_length = min(max(steps, 4), (self.time_limit or MAX_STEPS) - steps)
            self._require_memory(self.envs * group_size, steps + chunk_length)
            chunk, environments = self._sample_transitions(pi, has_diverged, environments, chunk_length)
            # Only an environment's first episode has been running for as long as the environment.
            chunk["mask"] = chunk["episode_steps"] == xp.arange(steps, steps + chunk_length)
            chunks.append(chunk)
            steps += chunk_length

        def join_chunks(name: str) -> Array:
            joined = xp.concatenate([chunk[name] for chunk in chunks], axis=-1)
            return joined.reshape(self.runs, self.envs, group_size, steps)

        arrays: NamedArrays = {
            name: join_chunks(name) for name in ("states", "actions", "action_probabilities", "mask")
        }
        rewards = xp.where(arrays["mask"], join_chunks("rewards"), 0)
        discounts = (1.0 if self.mdp.gamma is None else self.mdp.gamma) ** xp.arange(steps)
        returns = (rewards * discounts).cumsum(axis=-1)[..., -1]  # in order, so that padding cannot affect it
        return GroupBatch(self.mdp, pi, **arrays, rewards=rewards, returns=returns)

    def _require_memory(self, envs: int, steps: int) -> None:
        run_bytes = BYTES_PER_SAMPLE * envs * steps + 32 * self.mdp.R.size
        require_memory(
            f"A batch of {self.runs:,} runs x {envs:,} environments x {steps:,} steps", self.runs * run_bytes
        )

    def _add_shared_array(self, name: str, array: Array) -> ArrayRef:
        self._shared_arrays[name] = array
        return ArrayRef(name)

    def _draw_seeds(self) -> NDArray[np.uint64]:
        """Return a new seed for each run."""
        self._seeds, seeds = spawn_stream_states(self._seeds, 2).T
        return seeds

    def _create_environments(self, group_size: int) -> NamedArrays:
        """Return the state of ``envs`` groups in each run, with a row for each environment."""
        draws = RandomStream(spawn_stream_states(self._draw_seeds(), self.envs)).draw_integer()
        states = self._tables.sample_state(self.mdp.R.size, draws).astype(np.int64).repeat(group_size)
        environments = {
            "state": states,
            "elapsed_steps": np.zeros_like(states),
            "stream": spawn_stream_states(self._draw_seeds(), self.envs * group_size),
            "policy_offset": np.arange(self.runs).repeat(self.envs * group_size) * self.mdp.R.size,
        }
        return {name: array.reshape(-1, 1) for name, array in environments.items()}

    def _prepare_policy(self, probabilities: ArrayLike) -> tuple[Array, bool]:
        """Resolve the backend, and return a copy of the policy on its device."""
        self.backend = select_array_backend(self.backend, get_array_module(probabilities))
        xp = get_executor_class(self.backend).xp
        self._shared_arrays = {name: xp.asarray(array) for name, array in self._shared_arrays.items()}
        pi, has_diverged = validate_probabilities(probabilities, self.mdp, self.runs, xp)
        return pi.copy(), has_diverged

    def _sample_transitions(
        self, pi: Array, has_diverged: bool, environments: NamedArrays, steps: int
    ) -> tuple[NamedArrays, NamedArrays]:
        """Return the samples as ``[run, env, step]``, and the environments' new state."""
        xp, count = get_array_module(pi), len(environments["state"])
        rows = {name: xp.asarray(array).copy() for name, array in environments.items()}
        rows |= {name: xp.empty((count, steps), dtype) for name, dtype in SAMPLE_DTYPES.items()}
        shared = self._shared_arrays | {"probabilities": pi.ravel()}
        rows = run_kernel(
            take_environment_step, (self._table_refs, self.mdp.n_actions), shared, rows, steps, self.backend
        )
        samples = {
            name: xp.ascontiguousarray(rows.pop(name)).reshape(self.runs, -1, steps) for name in SAMPLE_DTYPES
        }
        if has_diverged:  # propagate NaN to every estimate of that run
            samples["rewards"] += 0 * samples["action_probabilities"]
        samples["terminated"] = xp.asarray(self.mdp.is_terminal).take(samples["next_states"])
        samples["truncated"] = (samples["episode_steps"] == (self.time_limit or 0) - 1) & ~samples[
            "terminated"
        ]
        return samples, rows
