"""Actor-critic agents with injectable faults, for the audit's tests and benchmark.

They share no code with the audit. The rollout follows the usual layout of A2C and PPO: one done flag for
each step, and at a truncation the discounted final value is added to the reward.
"""

import numpy as np

#: The code that the audit should report for each injected fault.
FAULT_CODES = {
    "policy_gradient_sign": "policy_gradient_sign",
    "squared_discount": "wrong_discount",
    "default_discount": "wrong_discount",
    "previous_reward": "reward_offset",
    "next_reward": "reward_offset",
    "terminal_value": "bootstrap_at_termination",
    "terminal_reset_value": "bootstrap_at_termination",
    "truncation_as_termination": "truncation_as_termination",
    "bootstrap_from_reset": "bootstrap_from_reset",
    "autoreset_step": "autoreset_step",
    "missing_trace_mask": "gae_mask",
    "late_trace_mask": "gae_mask",
    "late_done_flag": "gae_mask",
}


class Table:
    """Two logits and a value for each observation. An update averages over each observation's samples."""

    def __init__(self, size, rng, learning_rate=0.3, initial_scale=0.1):
        self.outputs, self.learning_rate = initial_scale * rng.normal(size=(size, 3)), learning_rate

    def apply_gradient(self, gradient, counts):
        self.outputs += self.learning_rate * gradient / np.maximum(counts, 1)[:, None]


class Network:
    """A tanh layer that the actor and the critic share, trained by Adam."""

    def __init__(self, size, rng, learning_rate=0.01, width=32):
        self.parameters = np.zeros((size + 4) * width + 3)
        self.layers, self.bias = self.parameters[:-3].reshape(size + 4, width), self.parameters[-3:]
        self.layers[:size] = rng.normal(size=(size, width)) / 2
        self.layers[-1] = rng.normal(size=width) / np.sqrt(width)
        self.learning_rate, self.mean, self.mean_square, self.update_count = learning_rate, 0, 0, 0
        self.compute_outputs()

    def compute_outputs(self):
        self.hidden = np.tanh(self.layers[:-4] + self.layers[-4])
        self.outputs = self.hidden @ self.layers[-3:].T + self.bias

    def apply_gradient(self, gradient, counts):
        gradient = gradient / counts.sum()
        hidden = gradient @ self.layers[-3:] * (1 - self.hidden**2)
        flat = np.concatenate([hidden, hidden.sum(0), gradient.T @ self.hidden, gradient.sum(0)], axis=None)
        self.update_count += 1
        self.mean = 0.9 * self.mean + 0.1 * flat
        self.mean_square = 0.999 * self.mean_square + 0.001 * flat**2
        scale = np.sqrt(self.mean_square / (1 - 0.999**self.update_count)) + 1e-5
        self.parameters += self.learning_rate * self.mean / (1 - 0.9**self.update_count) / scale
        self.compute_outputs()


def compute_first_probabilities(model):
    return (1 + np.tanh((model.outputs[:, 0] - model.outputs[:, 1]) / 2)) / 2


def iterate_samples(env, select_action, has_autoreset_step):
    """Yield (state, action, reward, terminated, truncated, final state, next state, episode step)."""
    state, episode_step = env.reset()[0].argmax(), 0
    while True:
        action = select_action(state)
        observation, reward, terminated, truncated, _ = env.step(action)
        final_state = observation.argmax()
        is_done = terminated or truncated
        next_state = env.reset()[0].argmax() if is_done else final_state
        if is_done and has_autoreset_step:
            yield state, action, reward, terminated, truncated, final_state, final_state, episode_step
            yield final_state, select_action(final_state), 0.0, False, False, next_state, next_state, 0
        else:
            yield state, action, reward, terminated, truncated, final_state, next_state, episode_step
        state, episode_step = next_state, 0 if is_done else episode_step + 1


def build_trainer(
    *faults,
    model_class=Table,
    gae_lambda=0.9,
    batch_length=16,
    updates=100,
    seed=0,
    anneals=False,
    uses_gamma_t=False,
    normalises_advantages=False,
    transform_reward=float,
    **model_options,
):
    """Return `train(make_env, gamma)` for A2C with GAE and the named `faults`."""
    assert set(faults) <= set(FAULT_CODES)

    def train(make_env, gamma):
        gamma = gamma**2 if "squared_discount" in faults else 0.99 if "default_discount" in faults else gamma
        env, rng = make_env(), np.random.default_rng(seed)
        size = env.observation_space.shape[0]
        model = model_class(size, rng, **model_options)
        initial_rate, first_probabilities = model.learning_rate, compute_first_probabilities(model).tolist()
        samples = iterate_samples(
            env, lambda state: int(rng.random() >= first_probabilities[state]), "autoreset_step" in faults
        )
        batch = [next(samples), next(samples)]
        reward_shift = ("next_reward" in faults) - ("previous_reward" in faults)
        for update in range(updates):
            # The batch is padded with one sample at each end, for the faults that shift an index.
            batch = batch[-2:] + [next(samples) for _ in range(batch_length)]
            values, advantages, advantage = model.outputs[:, 2].tolist(), [], 0.0
            for t in range(batch_length, 0, -1):
                state, _, _, terminated, truncated, final_state, next_state, _ = batch[t]
                target = transform_reward(batch[t + reward_shift][2])
                if truncated and "truncation_as_termination" not in faults:
                    target += gamma * values[next_state if "bootstrap_from_reset" in faults else final_state]
                if terminated and "terminal_value" in faults:
                    target += gamma * values[final_state]
                if terminated and "terminal_reset_value" in faults:
                    target += gamma * values[next_state]
                was_done = batch[t - 1][3] or batch[t - 1][4]
                is_done = was_done if "late_done_flag" in faults else terminated or truncated
                target += gamma * (not is_done) * values[next_state]
                is_cut = "missing_trace_mask" not in faults and (
                    was_done if "late_trace_mask" in faults else is_done
                )
                advantage = target - values[state] + gamma * gae_lambda * (not is_cut) * advantage
                advantages.append(advantage)
            states, actions, episode_steps = np.array([(s[0], s[1], s[7]) for s in batch[1:-1]]).T
            weights = errors = np.array(advantages[::-1])
            if normalises_advantages:
                weights = (weights - weights.mean()) / (weights.std() + 1e-8)
            if uses_gamma_t:
                weights = weights * gamma**episode_steps
            scores = (actions == 0) - np.array(first_probabilities)[states]
            actor = np.bincount(states, weights * scores, size) * (-1) ** ("policy_gradient_sign" in faults)
            model.learning_rate = initial_rate * (1 - anneals * update / updates)
            gradient = np.array([actor, -actor, np.bincount(states, errors, size)]).T
            model.apply_gradient(gradient, np.bincount(states, minlength=size))
            first_probabilities = compute_first_probabilities(model).tolist()

        def predict(observation):
            state = observation.argmax()
            return [first_probabilities[state], 1 - first_probabilities[state]], model.outputs[state, 2]

        return predict

    return train
