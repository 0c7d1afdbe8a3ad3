"""A model as a Gymnasium environment. It is imported on first use, since Gymnasium is optional."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from acbook.models.outcomes import Outcomes
from acbook.models.validation import Array, Mask

try:
    import gymnasium
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("as_env needs Gymnasium: pip install gymnasium") from error


class ModelEnv(gymnasium.Env[int, int]):
    """Observations and actions are the model's indices, and ``info["action_mask"]`` marks available actions.

    Agents may send any action, so an unavailable one is replaced by the first available one, which leaves
    the optimal values as they are. ``info["action"]`` is the one that was taken.
    """

    def __init__(
        self,
        outcomes: Outcomes,
        start: Array,
        terminal: Mask,
        available: Mask,
        render_mode: None = None,
        **options: object,
    ):
        if render_mode is not None:
            raise ValueError(
                f"render_mode must be None, as this environment has no rendering; got {render_mode!r}."
            )
        spaces: Any = map(gymnasium.spaces.Discrete, available.shape)
        self.observation_space, self.action_space = spaces
        self.initial_state_distrib, self.mdp_options = start, {"terminal": terminal, **options}
        rebuild = partial(ModelEnv, outcomes, start, terminal, available, render_mode=None, **options)
        self.spec = gymnasium.envs.registration.EnvSpec("acbook/MDP-v0", entry_point=rebuild)
        self._outcomes, self._terminal, self._available = outcomes, terminal, available
        self._start_cdf = np.cumsum(start)
        self._state: int | None = None

    @cached_property
    def P(self) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
        """``P[s][a]`` lists ``(probability, next state, reward, terminated)``; it is empty if unavailable."""
        S, A = self._available.shape
        table = {s: {a: [(1.0, s, 0.0, True)] * bool(self._terminal[s]) for a in range(A)} for s in range(S)}
        columns = (column.tolist() for column in (self._outcomes.pair, *self._outcomes[1:]))
        for pair, next_state, probability, reward in zip(*columns, strict=True):
            table[pair // A][pair % A].append(
                (probability, next_state, reward, bool(self._terminal[next_state]))
            )
        return table

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[int, dict[str, object]]:
        super().reset(seed=seed)
        self._state = state = self._sample_index(self._start_cdf)
        return state, {"action_mask": self._available[state].astype(np.int8)}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, object]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset before the first step.")
        if not self.action_space.contains(action):
            raise ValueError(f"action must be in {self.action_space}; got {action!r}.")
        state, reward, available = self._state, 0.0, self._available[self._state]
        action = int(action if available[int(action)] else available.argmax())
        if not self._terminal[state]:
            pair = state * len(available) + action
            low, high = self._outcomes.first[pair : pair + 2]
            k = low + self._sample_index(np.cumsum(self._outcomes.probability[low:high]))
            state, reward = int(self._outcomes.next[k]), float(self._outcomes.reward[k])
        self._state, info = state, {"action_mask": self._available[state].astype(np.int8), "action": action}
        return state, reward, bool(self._terminal[state]), False, info

    def _sample_index(self, cdf: Array) -> int:
        return int(cdf.searchsorted(self.np_random.random() * cdf[-1], side="right"))
