"""Batched training loops beside JAX's ``jit(vmap(scan))`` of the same algorithm, in float64.

Usage: ``batched.py [--seed=N] [part of a row's name]``. The sizes are drawn from the seed.
"""

import argparse
from functools import partial
from typing import NamedTuple

import batched_peers as peers
import gymnasium
import numpy as np
from scipy import stats
from simulate_peers import CPU_TUNINGS
from timing import format_duration, measure_best_time, measure_median_times, print_rows

import acbook as ac

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="?", default="")
parser.add_argument("--seed", type=int, default=1)
OPTIONS = parser.parse_args()
INPUT_WIDTH = 8


class BenchmarkCase(NamedTuple):
    algorithm: str
    hidden: int  # 0 for tables
    runs: int
    envs: int
    steps: int
    time_limit: int
    updates: int
    step_size: float


class Table:
    """A table with the methods of ``MLP``."""

    def forward(self, parameters):
        return parameters

    def backward(self, parameters, output_gradient):
        return output_gradient


def train_runs(case, mdp, actor, critic, theta, w):
    """Return the actor's final parameters."""
    theta, w, is_grouped = theta.copy(), w.copy(), case.algorithm == "GRPO"
    collector = ac.RolloutCollector(mdp, case.runs, 1 if is_grouped else case.envs, case.time_limit)
    for update in range(case.updates):
        pi = ac.compute_softmax(actor.forward(theta), mdp)
        if case.algorithm != "V-trace" or update % 10 == 0:
            behaviour = pi
        if is_grouped:
            groups = collector.collect_groups(pi, case.envs)
            advantages = ac.compute_group_advantages(groups.returns, "mean", divide_by_std=True)
            theta += case.step_size * actor.backward(theta, groups.compute_logit_gradient(advantages))
            continue
        batch, values = collector.collect(behaviour, case.steps), critic.forward(w)
        if case.algorithm == "V-trace":
            targets, advantages = ac.compute_vtrace(batch, values, pi, gae_lambda=0.95)
            errors = targets - batch.gather_values(values)
        else:
            errors = advantages = ac.compute_gae(batch, values, 0.95)
        if case.algorithm != "PPO":
            gradient = batch.compute_logit_gradient(advantages, None if behaviour is pi else pi)
            theta += case.step_size * actor.backward(theta, gradient)
            w += case.step_size * critic.backward(w, batch.compute_value_gradient(errors))
            continue
        minibatches = batch.iterate_minibatches(
            advantages, errors + batch.gather_values(values), count=2, epochs=4
        )
        for minibatch, advantages, targets in minibatches:
            pi = ac.compute_softmax(actor.forward(theta), mdp)
            ratios = minibatch.compute_ratios(pi)
            is_active = ((advantages > 0) & (ratios <= 1.2)) | ((advantages < 0) & (ratios >= 0.8))
            gradient = minibatch.compute_logit_gradient(is_active * ratios * advantages, pi)
            theta += case.step_size * actor.backward(theta, gradient)
            errors = targets - minibatch.gather_values(critic.forward(w))
            w += case.step_size * critic.backward(w, minibatch.compute_value_gradient(errors))
    return theta


def split_layers(parameters, hidden):
    first, second = np.split(parameters, [(INPUT_WIDTH + 1) * hidden], axis=1)
    layers = first.reshape(len(first), -1, hidden), second.reshape(len(first), hidden + 1, -1)
    return [(layer[:, :-1], layer[:, -1]) for layer in layers]


def compare_with_jax(case, S, A):
    mdp = ac.examples.garnet(S, A, 3)[0].replace(start=np.full(S, 1 / S))
    inputs = np.random.default_rng(0).normal(size=(S, INPUT_WIDTH))
    actor = critic = Table()
    theta, w = np.zeros((case.runs, S, A)), np.zeros((case.runs, S))
    peer_parameters = theta, w[..., None]
    if case.hidden:
        actor, critic = ac.MLP(inputs, (case.hidden,), A), ac.MLP(inputs, (case.hidden,))
        theta, w = actor.init_parameters(case.runs, 1, 0.01), critic.init_parameters(case.runs, 2)
        peer_parameters = split_layers(theta, case.hidden), split_layers(w, case.hidden)
    train = partial(train_runs, case, mdp, actor, critic, theta, w)

    def evaluate_logits(logits):
        return ac.evaluate_table(mdp, ac.compute_softmax(logits, mdp)).J

    expected_J, peer_calls = evaluate_logits(actor.forward(train())), []
    for is_per_state in (True, False) if case.hidden else (True,):
        for _, options in CPU_TUNINGS.values():
            peer_calls.append(
                peers.compile_training(case, mdp, inputs, peer_parameters, is_per_state, options)
            )
            result = peer_calls[-1]()
            logits = peers.jax.vmap(peers.apply_network, (0, None))(result, inputs) if case.hidden else result
            # The samples differ, so the two sides must agree in distribution.
            assert stats.ttest_ind(evaluate_logits(logits), expected_J).pvalue > 1e-5
    time, *peer_times = measure_median_times(train, *peer_calls, repeats=3)
    ratios = [f"{x / time:.1f}x" for x in np.reshape(peer_times, (-1, len(CPU_TUNINGS))).min(axis=1)]
    rate = case.runs * case.envs * case.steps * case.updates / time / 1e6
    size = f"{S}x{A}, {case.runs} x {case.envs} x {case.steps}"
    return [size, f"{rate:.1f}", ratios[0], ratios[1] if case.hidden else ""]


def measure_against_jax():
    rng = np.random.default_rng(OPTIONS.seed)
    for hidden in (0, 64):
        for algorithm in ("A2C", "V-trace", "PPO", "GRPO"):
            bounds = (10, 100), (2, 7), (32, 256), (4, 17), (8, 33)
            S, A, runs, envs, half_steps = (int(stats.loguniform.rvs(*x, random_state=rng)) for x in bounds)
            steps, name = 2 * half_steps, f"{algorithm}, {'64 hidden units' if hidden else 'tables'}"
            sample_count = 4e6 / (8 if hidden else 1) / (3 if algorithm == "PPO" else 1)
            updates = max(5, int(sample_count / (runs * envs * steps)))
            case = BenchmarkCase(
                algorithm,
                hidden,
                runs,
                envs,
                steps,
                steps if algorithm == "GRPO" else 100,
                updates,
                0.02 if hidden else 1,
            )
            if OPTIONS.only in name:
                yield [name, *compare_with_jax(case, S, A)]


def measure_expected_update():
    name = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    mdp = ac.MDP.from_gymnasium(gymnasium.make(name), gamma=0.99)
    tables = np.full(mdp.R.shape, 1 / mdp.n_actions), np.zeros(mdp.n_states)
    for time_limit, steps in (200, 128), (2000, 1280), (None, 128):
        call = partial(ac.compute_expected_update, mdp, *tables, steps=steps, time_limit=time_limit)
        yield [str(time_limit), str(steps), format_duration(measure_best_time(call))]


if __name__ == "__main__":
    header = ["Loop", "S x A, runs x envs x steps", "M samples/s", "JAX per state", "JAX per sample"]
    print_rows("Against JAX", header, measure_against_jax())
    print_rows("compute_expected_update on Taxi", ["Time limit", "Steps", "Time"], measure_expected_update())
