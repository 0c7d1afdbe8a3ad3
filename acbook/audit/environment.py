"""A probe as a Gymnasium environment. It is imported on first use, since Gymnasium is optional."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from acbook.audit.probes import Probe

try:
    import gymnasium
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("The audit needs Gymnasium: pip install gymnasium") from error

type Observation = NDArray[np.float32]


@dataclass
class TrainingRun:
    """The state that all environments of one call of ``train`` share."""

    probe: Probe
    #: The factor of every reward: 1, or -1 in a mirrored run.
    sign: int = 1
    #: The number of initial steps, over all environments, whose rewards are negated.
    negated_step_count: int = 0
    step_count: int = 0
    env_count: int = 0

    def make_env(self) -> ProbeEnv:
        self.env_count += 1
        return ProbeEnv(self, episode_index=self.env_count - 1)


class ProbeEnv(gymnasium.Env[Observation, np.int64]):
    """Each reset starts the next episode of the cycle. A seed has no effect, as nothing is random."""

    def __init__(self, run: TrainingRun, episode_index: int) -> None:
        self.observation_names = run.probe.observations
        self.observation_space = gymnasium.spaces.Box(0, 1, (len(self.observation_names),), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self._run, self._episode_index, self._step_index = run, episode_index, 0
        self._needs_reset = True

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Observation, dict[str, object]]:
        super().reset(seed=seed)
        episodes = self._run.probe.episodes
        self._episode_index += self._step_index > 0  # a repeated reset must not skip an episode
        self._episode = episodes[self._episode_index % len(episodes)]
        self._step_index, self._needs_reset = 0, False
        return self._encode_observation(self._episode.steps[0].observation), {}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, object]]:
        if self._needs_reset:
            raise gymnasium.error.ResetNeeded("Call reset first, and after terminated or truncated is True.")
        if action not in (0, 1):
            raise ValueError(f"action must be 0 or 1; got {action!r}.")
        run, (steps, final_observation, is_truncated) = self._run, self._episode
        _, reward, action_bonus = steps[self._step_index]
        sign = -run.sign if run.step_count < run.negated_step_count else run.sign
        reward = float(sign * (reward + action_bonus if action == 0 else reward - action_bonus))
        run.step_count += 1
        self._step_index += 1
        if self._step_index < len(steps):
            return self._encode_observation(steps[self._step_index].observation), reward, False, False, {}
        self._needs_reset = True
        return self._encode_observation(final_observation), reward, not is_truncated, is_truncated, {}

    def _encode_observation(self, name: str) -> Observation:
        observation = np.zeros(len(self.observation_names), np.float32)
        observation[self.observation_names.index(name)] = 1
        return observation
