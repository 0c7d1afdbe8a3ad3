"""Models that are ill-conditioned in float64, and transformations under which results must be invariant."""

import numpy as np
from scipy import sparse

import acbook as ac


def build_birth_death_mdp(up, R, gamma=None, down=None, **options):
    """Action a steps up from state s with probability up[s, a], and down with down[s, a], by default the
    remainder. Otherwise, and at a boundary, it stays. `up` and `down` broadcast against R[s, a]."""
    S, A = np.shape(R)
    up = np.broadcast_to(up, (S, A))
    down = 1 - up if down is None else np.broadcast_to(down, (S, A))
    probabilities = np.stack([down, (1 - up - down).clip(0), up], axis=-1)
    successors = (np.arange(S).repeat(A)[:, None] + [-1, 0, 1]).clip(0, S - 1)
    P = sparse.csr_array((probabilities.ravel(), successors.ravel(), 3 * np.arange(S * A + 1)), (S * A, S))
    return ac.MDP(P, R, gamma, **options)


def build_start_at_zero(S):
    return 1.0 * (np.arange(S) == 0)


def build_queue(S=200, up=(0.75,), gamma=None):
    """Drifts to the full end, and pays s / S. The empty queue is 3^S times rarer than the full one."""
    return build_birth_death_mdp(
        up, np.outer(np.arange(S) / S, np.ones(len(up))), gamma, start=build_start_at_zero(S)
    )


def build_double_well(S=80, up=(0.3,), gamma=None):
    """Each half drifts to its own end, and the upper half pays 1. By symmetry the gain is 1/2."""
    upper = (np.arange(S) >= S // 2)[:, None] & np.ones(len(up), dtype=bool)
    up, down = np.array(up), 1 - np.array(up)
    return build_birth_death_mdp(
        np.where(upper, down, up), 1.0 * upper, gamma, np.where(upper, up, down), start=build_start_at_zero(S)
    )


def build_river_swim(S=200, gamma=None):
    """Action 0 drifts down to a reward of 0.1, and action 1 up to a reward of 1. The best gain is 4/7."""
    R = np.zeros((S, 2))
    R[0, 0], R[-1, 1] = 0.1, 1
    return build_birth_death_mdp([0.3, 0.7], R, gamma, start=build_start_at_zero(S))


def build_adverse_drift(S=30, gamma=1):
    """Each step costs 1 until the last state. Action 0 drifts away from it, and action 1 approaches it.
    At gamma = 1 the best J is 5 - 10 (S - 1), and action 0 alone takes about 4^S steps."""
    return build_birth_death_mdp(
        [0.2, 0.1], -np.ones((S, 2)), gamma, [0.8, 0], start=build_start_at_zero(S), terminal=[S - 1]
    )


def build_corridor(S=300, gamma=0.9, slip=0.0, cost=0.0, distractor_reward=0.0):
    """Left or right. Going right from state S - 2 pays 1, and left from the first `distractor_reward`."""
    R = np.full((S, 2), -float(cost))
    R[-2, 1] += 1
    R[0, 0] += distractor_reward
    R[-1] = 0
    return build_birth_death_mdp([slip, 1 - slip], R, gamma, start=build_start_at_zero(S), terminal=[S - 1])


def build_stay_or_go(gamma=0.9, offset=0.0):
    """The README's model, with `offset` added to each reward."""
    return ac.MDP(np.eye(2)[[[0, 1], [0, 0]]], np.array([[1, 0], [4, 4]]) + offset, gamma, start=[1, 0])


def build_absorbing_penalty(penalty=-1e10, gamma=0.999):
    """The README's model with a third action, into an absorbing state that pays `penalty` a step."""
    R = [[1, 0, 0], [4, 4, 0], [penalty] * 3]
    return ac.MDP(np.eye(3)[[[0, 1, 2], [0, 0, 2], [2, 2, 2]]], R, gamma, start=[1, 0, 0])


def build_rare_events(seed, S=8, A=2, gamma=0.9, decades=12, terminal=False):
    """A ring with shortcuts, whose probabilities and rewards each span many orders of magnitude."""
    rng = np.random.default_rng(seed)
    edges = (rng.random((S, A, S)) < 2 / S) | np.roll(np.eye(S, dtype=bool), 1, axis=1)[:, None]
    P = (edges | np.eye(S, dtype=bool)[:, None]) * 10 ** -rng.uniform(0, decades, (S, A, S))
    R = rng.normal(size=(S, A)) * 10 ** rng.uniform(-decades / 2, decades / 2, (S, A))
    R *= rng.random((S, A)) < 0.6
    R[-1] *= not terminal
    return ac.MDP(
        P / P.sum(axis=2, keepdims=True), R, gamma, start=build_start_at_zero(S), terminal=[S - 1] * terminal
    )


#: Small enough for the oracle. Each has a gamma and two or more actions.
MODELS = {
    "queue": lambda: build_queue(40, (0.75, 0.9), 0.99),
    "wells": lambda: build_double_well(40, (0.05, 0.1), 1 - 1e-12),
    "river": lambda: build_river_swim(40, 0.999),
    "adverse drift": lambda: build_adverse_drift(40),
    "sparse reward": lambda: build_corridor(40, 0.3, slip=0.1),
    "offset": lambda: build_stay_or_go(0.9999, 1e9),
    "absorbing penalty": build_absorbing_penalty,
    "rare events": lambda: build_rare_events(0, gamma=1, terminal=True),
}


def _rebuild_mdp(mdp, P, R, start, is_terminal):
    return ac.MDP(P, R, mdp.gamma, start=start, terminal=np.flatnonzero(is_terminal))


def permute_states(mdp, order):
    """The model whose state i is mdp's state order[i]. Its v is v[order], and pi[order] the same policy."""
    pairs = np.arange(mdp.R.size).reshape(mdp.R.shape)[order].ravel()
    P = mdp.transitions[pairs][:, order]
    return _rebuild_mdp(mdp, P, mdp.R[order], mdp.start[order], mdp.is_terminal[order])


def add_unreachable_state(mdp, reward=-1e12, stay=0.5):
    """One more state, the last, which is unreachable. It has a self-loop of probability `stay`."""
    S, A = mdp.R.shape
    rows = np.zeros((A, S + 1))
    rows[:, [mdp.start.argmax(), S]] = 1 - stay, stay
    P = sparse.vstack(
        [sparse.hstack([mdp.transitions, sparse.csr_array((S * A, 1))]), sparse.csr_array(rows)]
    )
    R = np.vstack([mdp.R, np.full(A, reward)])
    return _rebuild_mdp(mdp, P, R, np.append(mdp.start, 0), np.append(mdp.is_terminal, False))


def transform_rewards(mdp, scale=1.0, shift=0.0):
    """The rewards scale * R + shift."""
    return _rebuild_mdp(mdp, mdp.transitions, scale * mdp.R + shift, mdp.start, mdp.is_terminal)
