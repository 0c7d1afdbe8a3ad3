"""The audit's model of autoreset agrees with Gymnasium's own vector environment."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import acbook as ac


def build_td_trainer(autoreset_mode, omits_reset_step):
    def train(make_env, gamma):
        envs = SyncVectorEnv([make_env] * 2, autoreset_mode=autoreset_mode)
        observations, _ = envs.reset(seed=0)
        w, was_done = np.zeros(observations.shape[1]), np.zeros(2, dtype=bool)
        for _ in range(500):
            next_observations, rewards, terminated, truncated, _ = envs.step(np.zeros(2, dtype=int))
            deltas = rewards + gamma * ~terminated * (next_observations @ w) - observations @ w
            w += 0.3 * np.where(was_done & omits_reset_step, 0, deltas) @ observations
            observations, was_done = next_observations, terminated | truncated
        return lambda observation: ([1, 0], w @ observation)

    return train


@pytest.mark.parametrize(
    ("autoreset_mode", "omits_reset_step", "faults"),
    [
        (AutoresetMode.NEXT_STEP, True, []),
        (AutoresetMode.NEXT_STEP, False, ["autoreset_step"]),
        (AutoresetMode.SAME_STEP, False, ["bootstrap_from_reset"]),
    ],
)
def test_td_critic_on_sync_vector_env(autoreset_mode, omits_reset_step, faults):
    train = build_td_trainer(autoreset_mode, omits_reset_step)
    report = ac.audit_agent(train, probes=["returns", "termination", "truncation", "autoreset"])
    assert (report.faults, report.inconclusive) == (faults, [])
