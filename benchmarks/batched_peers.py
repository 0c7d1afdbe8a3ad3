"""A2C, V-trace, PPO and GRPO as JAX's ``jit(vmap(scan))``, with acbook's generator and alias tables.

The policy and the critic are tables, or networks evaluated for each sample or once for each state.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
from simulate_peers import TableOps, gather_entries, generate_draws

from acbook.sampled.alias_tables import get_alias_tables
from acbook.sampled.rng import create_stream_states


def apply_network(layers, inputs):
    (weights, biases), (output_weights, output_biases) = layers
    return jnp.tanh(inputs @ weights + biases) @ output_weights + output_biases


def compile_training(case, mdp, inputs, parameters, is_per_state, options):
    """Return a function that trains every run. ``parameters`` is the pair (actor, critic), by run."""
    (S, A), tables = mdp.R.shape, jax.device_put(get_alias_tables(mdp)._asdict())
    ops, inputs = TableOps(tables, A, "scatter"), jnp.asarray(inputs)

    def bind_function(parameters, transform=lambda outputs: outputs):
        """Return ``states -> transform(outputs)``."""
        if case.hidden and not is_per_state:
            return lambda states: transform(apply_network(parameters, gather_entries(inputs, states)))
        table = transform(apply_network(parameters, inputs) if case.hidden else parameters)
        return lambda states: gather_entries(table, states)

    def select_actions(table, actions):
        return jnp.where(jnp.arange(A) == actions[..., None], table, 0).sum(axis=-1)

    def collect_batch(actor, environments):
        compute_probabilities = bind_function(actor, jax.nn.softmax)

        def take_step(carry, _):
            states, elapsed, streams = carry
            draws = generate_draws(run := SimpleNamespace(stream=streams))
            pi = compute_probabilities(states)
            actions = ops.sample_action(pi.T, next(draws))
            next_states = ops.sample_state(states * A + actions, next(draws))
            is_done = elapsed + 1 >= case.time_limit
            successors = jnp.where(is_done, next(draws) * S >> 32, next_states)
            rewards = gather_entries(tables["row_rewards"], states * A + actions)
            sample = states, actions, select_actions(pi, actions), rewards, next_states, is_done
            return (successors, jnp.where(is_done, 0, elapsed + 1), run.stream), sample

        return jax.lax.scan(take_step, environments, length=case.steps)

    def compute_discounted_sums(terms, decays):
        def add_term(total, pair):
            return (total := pair[0] + pair[1] * total), total

        return jax.lax.scan(add_term, jnp.zeros(terms.shape[1:]), (terms, decays), reverse=True)[1]

    def take_gradient_step(parameters, samples):
        states, actions, old_probabilities, advantages, targets = samples

        def compute_objective(parameters):
            log_pi = select_actions(bind_function(parameters[0], jax.nn.log_softmax)(states), actions)
            objective = log_pi * advantages
            if case.algorithm == "PPO":
                ratios = jnp.exp(log_pi) / old_probabilities
                objective = jnp.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages)
            if case.algorithm == "GRPO":
                return objective.sum(axis=0).mean()
            return (
                objective.mean()
                - 0.5 * ((targets - bind_function(parameters[1])(states)[..., 0]) ** 2).mean()
            )

        gradients = jax.grad(compute_objective)(parameters)
        return jax.tree.map(lambda x, gradient: x + case.step_size * gradient, parameters, gradients), None

    def update_parameters(carry, update_index):
        parameters, behaviour, environments = carry
        if case.algorithm == "V-trace":
            behaviour = jax.tree.map(lambda *x: jnp.where(update_index % 10, *x), behaviour, parameters[0])
        if case.algorithm == "GRPO":  # the environments of a run are one group
            environments = jnp.full(case.envs, environments[0][0]), *environments[1:]
        environments, batch = collect_batch(
            behaviour if case.algorithm == "V-trace" else parameters[0], environments
        )
        states, actions, probabilities, rewards, next_states, is_done = batch
        if case.algorithm == "GRPO":
            returns = mdp.gamma ** jnp.arange(case.steps) @ rewards
            advantages, targets = (returns - returns.mean()) / returns.std(), None
        else:
            compute_values = bind_function(parameters[1])
            values = compute_values(states)[..., 0]
            deltas = rewards + mdp.gamma * compute_values(next_states)[..., 0] - values
            decays, rho = jnp.where(is_done, 0, 0.95 * mdp.gamma), 1.0
            if case.algorithm == "V-trace":
                pi = bind_function(parameters[0], jax.nn.softmax)(states)
                rho = jnp.minimum(1, select_actions(pi, actions) / probabilities)
            advantages = compute_discounted_sums(rho * deltas, rho * decays)  # both thresholds are 1
            targets = advantages + values
        samples = states, actions, probabilities, advantages, targets
        if case.algorithm != "PPO":
            return (take_gradient_step(parameters, samples)[0], behaviour, environments), None
        draws = generate_draws(
            SimpleNamespace(stream=environments[2][0] ^ jnp.arange(4 * states.size, dtype="uint64"))
        )
        keys = (next(draws) << 20).reshape(4, -1) | jnp.arange(states.size)
        order = (jnp.sort(keys) & (2**20 - 1)).reshape(8, -1)  # 4 epochs of 2 minibatches
        parameters, _ = jax.lax.scan(
            take_gradient_step, parameters, [gather_entries(x.ravel(), order) for x in samples]
        )
        return (parameters, behaviour, environments), None

    def train_run(parameters, streams):
        environments = (streams % S).astype(jnp.int64), jnp.zeros(case.envs, jnp.int64), streams
        carry = parameters, parameters[0], environments
        return jax.lax.scan(update_parameters, carry, jnp.arange(case.updates))[0][0][0]

    compiled = jax.jit(jax.vmap(train_run), compiler_options=options)
    streams = create_stream_states(0, case.runs * case.envs).reshape(case.runs, -1)
    return lambda: jax.device_get(compiled(parameters, streams))
