"""The algorithms of ``simulate``, written directly in JAX.

The peer uses acbook's generator and alias tables, so neither side gains from cheaper sampling. It follows the
same trajectory from the same seed, which the benchmark checks, and records the same checkpoints.
"""

from functools import reduce
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import acbook as ac
from acbook.sampled.alias_tables import get_alias_tables
from acbook.sampled.rng import DRAW_RANGE, GOLDEN_GAMMA, create_stream_states

jax.config.update("jax_enable_x64", True)
UNCHECKED = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
STYLES = ["scatter", "unrolled", "one-hot"]  # "unrolled" scatters, and writes the softmax action by action

#: The scan's unroll factor and XLA's options. On the CPU, XLA's default vectors are 256 bits, and its
#: multithreading can slow a small step.
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
CPU_TUNINGS = {
    "": (1, WIDE_VECTORS),
    ", serial": (1, WIDE_VECTORS | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}),
}
GPU_TUNINGS = {", unroll=4": (4, {})}


def gather_entries(array, index):
    return array.at[index].get(**UNCHECKED)


def generate_draws(run):
    while True:
        run.stream = run.stream + np.uint64(GOLDEN_GAMMA)
        z = (run.stream ^ (run.stream >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
        z = z ^ (z >> 31)
        yield (z >> 32).astype(jnp.int64)
        yield (z & np.uint64(DRAW_RANGE - 1)).astype(jnp.int64)


class TableOps:
    """Accesses to a run's tables, and sampling, in one of ``STYLES``."""

    def __init__(self, tables, n_actions, style):
        self.tables, self.A, self.style = tables, n_actions, style

    def mask_row(self, array, s):
        return (jnp.arange(len(array)) == s).reshape(-1, *[1] * (array.ndim - 1))

    def read_row(self, array, s):
        if self.style == "one-hot":
            return jnp.where(self.mask_row(array, s), array, 0).sum(0)
        return gather_entries(array, s)

    def add_to_row(self, array, s, increment):
        if self.style == "one-hot":
            return jnp.where(self.mask_row(array, s), array + increment, array)
        return array.at[s].add(increment, unique_indices=True, **UNCHECKED)

    def decay_and_add_row(self, array, decay, s, increment):
        """A pass over the whole table is needed anyway, so the addition is fused with it."""
        return decay * array + jnp.where(self.mask_row(array, s), increment, 0)

    def sample_state(self, row, draw):
        first = gather_entries(self.tables["row_starts"], row).astype(jnp.int64)
        scaled = draw * (gather_entries(self.tables["row_starts"], row + 1) - first)
        cell = 3 * (first + (scaled >> 32))
        cell += 1 + ((scaled & (DRAW_RANGE - 1)) >= gather_entries(self.tables["cells"], cell))
        return gather_entries(self.tables["cells"], cell).astype(jnp.int64)

    def compute_probabilities(self, theta, s):
        features = self.tables["features"]
        logits = (
            self.read_row(theta, s) if features is None else (gather_entries(features, s) * theta).sum(-1)
        )
        if self.style != "unrolled":
            return jax.nn.softmax(logits)
        max_logit = reduce(jnp.maximum, list(logits))
        weights = [jnp.exp(logit - max_logit) for logit in logits]
        return [x / sum(weights) for x in weights]

    def sample_action(self, pi, draw):
        cumulative, a = 0.0, 0
        for b in range(self.A - 1):  # faster than cumsum on so short an axis
            cumulative += pi[b]
            a += draw / DRAW_RANGE >= cumulative
        return a

    def scale_score(self, step_size, a, pi):
        if self.style == "unrolled":
            return jnp.stack([step_size * ((a == b) - pi[b]) for b in range(self.A)])
        return step_size * ((jnp.arange(self.A) == a) - pi)


def compute_td_error(ops, p, x):
    return x.reward + x.gamma * ops.read_row(p["w"], x.s_next) - ops.read_row(p["w"], x.s)


def update_td(ops, p, x, alpha, beta):
    if ops.tables["phi"] is None:
        delta = compute_td_error(ops, p, x)
        theta = ops.add_to_row(p["theta"], x.s, ops.scale_score(alpha * delta, x.a, x.pi))
        return {"theta": theta, "w": ops.add_to_row(p["w"], x.s, beta * delta)}
    phi, phi_next = (gather_entries(ops.tables["phi"], s) for s in (x.s, x.s_next))
    delta = x.reward + ((x.gamma * phi_next - phi) * p["w"]).sum()
    increments = ops.scale_score(alpha * delta, x.a, x.pi)[:, None] * gather_entries(
        ops.tables["features"], x.s
    )
    return {"theta": p["theta"] + increments.sum(0), "w": p["w"] + beta * delta * phi}


def update_traces(ops, p, x, alpha, beta):
    delta = compute_td_error(ops, p, x)
    z_theta = ops.decay_and_add_row(p["z_theta"], 0.9 * x.carry, x.s, ops.scale_score(1, x.a, x.pi))
    z_w = ops.decay_and_add_row(p["z_w"], 0.9 * x.carry, x.s, 1)
    theta, w = p["theta"] + alpha * delta * z_theta, p["w"] + beta * delta * z_w
    return {"theta": theta, "w": w, "z_theta": z_theta, "z_w": z_w}


def apply_emphatic_rule(ops, p, x, alpha, beta):
    follow_on = 1 + x.carry * p["follow_on"]
    return update_td(ops, p, x, alpha * follow_on, beta * follow_on) | {"follow_on": follow_on}


def update_sarsa(ops, p, x, alpha, beta):
    a_next = ops.sample_action(ops.compute_probabilities(p["theta"], x.s_next), next(x.random))
    row, row_next, actions = ops.read_row(p["w"], x.s), ops.read_row(p["w"], x.s_next), jnp.arange(ops.A)
    q = jnp.where(actions == x.a, row, 0).sum()
    delta = x.reward + x.gamma * jnp.where(actions == a_next, row_next, 0).sum() - q
    advantage = q - sum(row[b] * x.pi[b] for b in range(ops.A))
    # Adding 0 * delta orders the reads before the write, without which XLA copies theta at every step.
    theta = ops.add_to_row(p["theta"], x.s, ops.scale_score(alpha * advantage + 0 * delta, x.a, x.pi))
    return {"theta": theta, "w": ops.add_to_row(p["w"], x.s, beta * delta * (actions == x.a))}


def apply_compatible_rule(ops, p, x, alpha, beta, natural=False):
    next(x.random)  # acbook draws a next action for every action-value critic
    psi = ops.scale_score(1, x.a, x.pi)
    advantage, scores = (
        (ops.read_row(p["w"], x.s) * psi).sum(),
        ops.decay_and_add_row(p["scores"], x.carry, x.s, psi),
    )
    theta = (
        p["theta"] + alpha * p["w"] if natural else ops.add_to_row(p["theta"], x.s, alpha * advantage * psi)
    )
    w = ops.decay_and_add_row(p["w"] + beta * x.reward * scores, 1, x.s, -beta * advantage * psi)
    return {"theta": theta, "w": w, "scores": scores}


def apply_natural_rule(ops, p, x, alpha, beta):
    return apply_compatible_rule(ops, p, x, alpha, beta, natural=True)


def update_tdc(ops, p, x, alpha, beta):
    delta, predicted_error, updated = (
        compute_td_error(ops, p, x),
        ops.read_row(p["u"], x.s),
        update_td(ops, p, x, alpha, beta),
    )
    w = ops.add_to_row(updated["w"], x.s_next, -beta * x.gamma * predicted_error)
    return updated | {"w": w, "u": ops.add_to_row(p["u"], x.s, beta * (delta - predicted_error))}


def update_adam(ops, p, x, alpha, beta):
    delta = compute_td_error(ops, p, x)
    g = ops.scale_score(delta, x.a, x.pi)
    m, v = (
        ops.decay_and_add_row(p["m"], 0.9, x.s, 0.1 * g),
        ops.decay_and_add_row(p["v"], 0.999, x.s, 0.001 * g**2),
    )
    mass1, mass2 = 0.9 * p["mass1"] + 0.1, 0.999 * p["mass2"] + 0.001
    theta = p["theta"] + alpha / mass1 * m / (jnp.sqrt(v * (1 / mass2)) + 1e-8)
    return {
        "theta": theta,
        "w": ops.add_to_row(p["w"], x.s, beta * delta),
        "m": m,
        "v": v,
        "mass1": mass1,
        "mass2": mass2,
    }


def create_initial_memory(rule, S, A, n_features):
    """Return zeros for each variable of a run, and the names that ``simulate`` returns."""
    table, values = (S, A), (S,)
    memory = {
        update_traces: {"z_theta": table, "z_w": values},
        apply_emphatic_rule: {"follow_on": ()},
        update_sarsa: {"w": table},
        apply_compatible_rule: {"w": table, "scores": table},
        apply_natural_rule: {"w": table, "scores": table},
        update_tdc: {"u": values},
        update_adam: {"m": table, "v": table, "mass1": (), "mass2": ()},
    }
    shapes = {"theta": n_features or table, "w": n_features or values} | memory.get(rule, {})
    return {name: jnp.zeros(shape) for name, shape in shapes.items()}, [*shapes][
        : None if rule in (update_tdc, update_adam) else 2
    ]


def compile_actor_critic(
    mdp, policy, rule, style, tuning, *, alpha, beta, steps, runs, checkpoints, critic, sampling, replay
):
    """Return a function that runs ``jit(vmap(scan))`` and gives ``theta[checkpoint, run, :]`` on the host.

    An outer scan records ``checkpoints`` evenly spaced checkpoints.
    """
    (S, A), gamma, (unroll, options) = mdp.R.shape, mdp.gamma, tuning
    tables = get_alias_tables(mdp)._asdict() | {"features": policy.features, "phi": critic}
    initial_memory, recorded_names = create_initial_memory(
        rule, S, A, policy.features is not None and policy.n_params
    )
    uniform_range = get_alias_tables(mdp).find_uniform_range(S * A)

    def sample_initial_state(ops, draw):
        return (
            uniform_range[0] + (draw * uniform_range[1] >> 32)
            if uniform_range
            else ops.sample_state(S * A, draw)
        )

    def run_to_checkpoint(tables, carry):
        ops = TableOps(tables, A, style)

        def take_step(carry, _):
            p, s, stream, t, episode_step, weight, continues, buffer = carry
            random = generate_draws(run := SimpleNamespace(stream=stream))
            pi = ops.compute_probabilities(p["theta"], s)
            a = ops.sample_action(pi, next(random))
            successor = s_next = ops.sample_state(s * A + a, next(random))
            reward, step_size, resets = gather_entries(tables["row_rewards"], s * A + a), alpha, False
            if isinstance(sampling, ac.Episodes):
                resets, step_size = episode_step + 1 >= sampling.length, alpha * weight
                episode_step, weight = (
                    jnp.where(resets, 0, episode_step + 1),
                    jnp.where(resets, 1.0, weight * gamma),
                )
            elif sampling is None:
                resets = next(random) >= round(gamma * DRAW_RANGE)
            if sampling != "unbroken":
                successor = jnp.where(resets, sample_initial_state(ops, next(random)), s_next)
            if replay:
                buffer = buffer.at[t % replay].set(jnp.stack([s, a, s_next, reward]), **UNCHECKED)
                row = gather_entries(buffer, (next(random) * jnp.minimum(t + 1, replay)) >> 32)
                (s, a, s_next), reward = row[:3].astype(jnp.int64), row[3]
                pi = ops.compute_probabilities(p["theta"], s)
            x = SimpleNamespace(
                s=s, a=a, reward=reward, s_next=s_next, gamma=gamma, pi=pi, carry=continues, random=random
            )
            p = rule(ops, p, x, step_size, beta)
            return (
                p,
                successor,
                run.stream,
                t + 1,
                episode_step,
                weight,
                jnp.where(resets, 0.0, 1.0),
                buffer,
            ), None

        return jax.lax.scan(take_step, carry, length=steps // checkpoints, unroll=unroll)[0]

    def create_carry(tables, stream):
        random = generate_draws(run := SimpleNamespace(stream=stream))
        s = sample_initial_state(TableOps(tables, A, style), next(random))
        return initial_memory, s, run.stream, 0, 0, 1.0, 0.0, jnp.zeros((replay or 0, 4))

    def run_ensemble(tables, streams):
        def record_checkpoint(carry, _):
            carry = jax.vmap(run_to_checkpoint, (None, 0))(tables, carry)
            return carry, [carry[0][name] for name in recorded_names]

        return jax.lax.scan(
            record_checkpoint, jax.vmap(create_carry, (None, 0))(tables, streams), length=checkpoints
        )[1]

    compiled, tables = jax.jit(run_ensemble, compiler_options=options), jax.device_put(tables)
    return lambda: jax.device_get(compiled(tables, create_stream_states(0, runs)))[0].reshape(
        checkpoints, runs, -1
    )
