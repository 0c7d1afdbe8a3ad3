"""The book's named models. Each function returns ``(mdp, policy)``.

The policy is the example's own parametrisation, and tabular where it has none.
Constants hold the critic features and fixed policies that go with an example.
"""

from collections.abc import Callable
from math import comb
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from acbook.models.mdp import MDP
from acbook.models.policy import Softmax
from acbook.models.validation import Array, make_read_only, require_memory, to_finite_array, validate_integer


class Example(NamedTuple):
    """A model and a class of policies on it."""

    mdp: MDP
    policy: Softmax


def _with_tabular_policy(mdp: MDP) -> Example:
    return Example(mdp, Softmax.tabular(mdp))


def _with_logistic_policy(mdp: MDP, action: int, *groups: list[int]) -> Example:
    """Two actions, of which ``action`` has probability ``sigma(theta[k])`` in the states ``groups[k]``."""
    features = np.zeros((mdp.n_states, 2, len(groups)))
    for k, states in enumerate(groups):
        features[states, action, k] = 1
    return Example(mdp, Softmax(features))


def _build_deterministic_P(successors: ArrayLike) -> Array:
    """``P[s, a, s']`` from ``successors[s][a]``."""
    successors = np.asarray(successors)
    return np.eye(len(successors))[successors]


def short_corridor(gamma: float = 1.0) -> Example:
    """Sutton and Barto's Example 13.1: three aliased states, with the actions swapped in the second.

    Every step costs 1, and ``pi(right) = sigma(theta)`` in all three.
    """
    P = _build_deterministic_P([[0, 1], [2, 0], [1, 3], [3, 3]])
    names = ["start", "swapped", "last", "goal"]
    mdp = MDP(P, -np.ones((4, 2)), gamma, [1, 0, 0, 0], [3], names, ["left", "right"])
    return _with_logistic_policy(mdp, 1, [0, 1, 2])


def gridworld(gamma: float = 0.9) -> Example:
    """Sutton and Barto's Example 3.5. State ``5 * row + column`` of a 5 by 5 grid.

    Any action in (0, 1) pays 10 and leads to (4, 1); in (0, 3) it pays 5 and leads to (2, 3).
    A move off the grid leaves the state unchanged and costs 1.
    """
    displacements = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
    cells = np.array(list(np.ndindex(5, 5)))
    targets = cells[:, None] + list(displacements.values())
    successors = targets.clip(0, 4) @ [5, 1]
    R = np.where((targets == targets.clip(0, 4)).all(axis=-1), 0, -1)
    successors[1], R[1] = 21, 10
    successors[3], R[3] = 13, 5
    names = [f"{row},{column}" for row, column in cells]
    return _with_tabular_policy(
        MDP(_build_deterministic_P(successors), R, gamma, state_names=names, action_names=displacements)
    )


def baird_star(gamma: float = 0.99) -> Example:
    """Baird's star: "dashed" leads to one of six upper states at random, and "solid" to the lower one.

    No reward is paid. It goes with ``BAIRD_FEATURES``, ``BAIRD_TARGET`` and ``BAIRD_BEHAVIOUR``.
    ``pi(solid) = sigma(theta)`` everywhere, so the target is the limit of large ``theta``.
    """
    P = np.zeros((7, 2, 7))
    P[:, 0, :6], P[:, 1, 6] = 1 / 6, 1
    names = [*(f"upper {k}" for k in range(1, 7)), "lower"]
    mdp = MDP(P, np.zeros((7, 2)), gamma, state_names=names, action_names=["dashed", "solid"])
    return _with_logistic_policy(mdp, 1, list(range(7)))


#: The critic's features ``phi[7, 8]`` for :func:`baird_star`.
BAIRD_FEATURES = make_read_only(np.column_stack([np.diag([2.0] * 6 + [1.0]), [1.0] * 6 + [2.0]]))
#: The policy ``[7, 2]`` that always takes "solid".
BAIRD_TARGET = make_read_only(np.tile([0.0, 1.0], (7, 1)))
#: The behaviour ``[7, 2]`` that takes "solid" with probability 1/7.
BAIRD_BEHAVIOUR = make_read_only(np.tile([6 / 7, 1 / 7], (7, 1)))


def ring(gamma: float | None = None) -> Example:
    """A to B to C to A, paying 1 on arrival in A: a periodic chain with one action."""
    P = _build_deterministic_P([[1], [2], [0]])
    return _with_tabular_policy(
        MDP(P, [[0], [0], [1]], gamma, state_names=["A", "B", "C"], action_names=["next"])
    )


def forest(gamma: float = 0.9, fire: float = 0.1) -> Example:
    """The forest of pymdptoolbox. Waiting ages it unless it burns; cutting makes it young again."""
    P = _build_deterministic_P([[1, 0], [2, 0], [2, 0]])
    P[:, 0] = (1 - fire) * P[:, 0] + fire * P[:, 1]
    R, names = [[0, 0], [0, 1], [4, 2]], ["young", "grown", "old"]
    return _with_tabular_policy(MDP(P, R, gamma, state_names=names, action_names=["wait", "cut"]))


def cycling(reward_scale: float = 1.0, gamma: float = 0.8) -> Example:
    """The cycling model, with a limit cycle at equal step sizes. States are -1 and +1; actions -1, 0 and +1.

    ``r(s, a) = 9 a^2 - 15 s a``, the next state is +1 with probability ``(1 + a) / 2``, and in both states
    ``pi`` is proportional to ``(exp(-theta), 4, exp(theta))``.
    """
    s, a = np.meshgrid([-1, 1], [-1, 0, 1], indexing="ij")
    P = np.stack([(1 - a) / 2, (1 + a) / 2], axis=-1)
    R = reward_scale * (9 * a**2 - 15 * s * a)
    mdp = MDP(P, R, gamma, state_names=["−1", "+1"], action_names=["−1", "0", "+1"])
    return Example(mdp, Softmax(a[..., None], offset=np.where(a == 0, np.log(4), 0)))


def stay_or_go(gamma: float = 0.9) -> Example:
    """Stay or go, where a critic can reverse the actor. ``pi(go) = sigma(theta)``, and the start is home.

    At home "stay" pays 1, and "go" pays 0 and leads away. Away, either action pays 4 and leads home.
    """
    P = _build_deterministic_P([[0, 1], [0, 0]])
    mdp = MDP(P, [[1, 0], [4, 4]], gamma, [1, 0], None, ["home", "away"], ["stay", "go"])
    return _with_logistic_policy(mdp, 1, [0])


def wrong_way(gamma: float = 0.5, shared: bool = True) -> Example:
    """Two states, where the update along a single trajectory converges to the worst policy.

    ``pi(1|s)`` is ``sigma(theta)`` in both states if ``shared``, and ``sigma(theta[s])`` if not.
    """
    P = [[[3 / 4, 1 / 4], [3 / 4, 1 / 4]], [[1 / 4, 3 / 4], [1 / 2, 1 / 2]]]
    mdp = MDP(P, [[7, 8], [0, -4]], gamma, start=[1, 0])
    return _with_logistic_policy(mdp, 1, [0, 1]) if shared else _with_logistic_policy(mdp, 1, [0], [1])


def aliased_fork(gamma: float = 1.0) -> Example:
    """The aliased fork, where importance-sampling ratios alone bias the actor.

    It goes with ``FORK_BEHAVIOUR``.

    From s0, left leads to s1 and right to s2. Then left pays 2 in s1, and right pays 1 in s2.
    ``pi(left)`` is ``sigma(theta[0])`` in s0, and ``sigma(theta[1])`` in both s1 and s2.
    """
    P, R = _build_deterministic_P([[1, 2], [3, 3], [3, 3], [3, 3]]), [[0, 0], [2, 0], [0, 1], [0, 0]]
    mdp = MDP(P, R, gamma, [1, 0, 0, 0], [3], ["s0", "s1", "s2", "end"], ["left", "right"])
    return _with_logistic_policy(mdp, 0, [0], [1, 2])


#: The behaviour ``[4, 2]`` that goes left with probability 1/4 in :func:`aliased_fork`.
FORK_BEHAVIOUR = make_read_only(np.tile([1 / 4, 3 / 4], (4, 1)))


def w_to_2w(gamma: float = 0.9) -> Example:
    """Two states, where off-policy TD diverges. The action picks the next state, and no reward is paid.

    It goes with ``ONE_TWO_FEATURES`` and :func:`sticky_behaviour`. ``pi(to 2w) = sigma(theta)``, so the
    target, which always goes there, is the limit of large ``theta``.
    """
    P = _build_deterministic_P([[0, 1], [0, 1]])
    mdp = MDP(P, np.zeros((2, 2)), gamma, state_names=["w", "2w"], action_names=["to w", "to 2w"])
    return _with_logistic_policy(mdp, 1, [0, 1])


#: One feature for two states, ``phi[2, 1]``: 1 in the first and 2 in the second.
ONE_TWO_FEATURES = make_read_only(np.array([[1.0], [2.0]]))


def sticky_behaviour(stay: float = 0.9) -> Array:
    """The behaviour policy of :func:`w_to_2w` that stays in the current state with probability ``stay``."""
    return np.array([[stay, 1 - stay], [1 - stay, stay]])


def one_state(gamma: float = 0.9) -> Example:
    """One state, whose reward is the action, 0 or 1. ``pi(1) = sigma(theta)``."""
    return _with_logistic_policy(MDP(np.ones((1, 2, 1)), [[0, 1]], gamma), 1, [0])


def two_step_mismatch() -> Example:
    """A two-step MDP in which an exact critic has a higher variance than REINFORCE.

    Two undiscounted steps pay 1 if their actions differ. The state remembers the first action, and
    ``pi(1) = sigma(theta)`` everywhere.
    """
    P, R = _build_deterministic_P([[1, 2], [3, 3], [3, 3], [3, 3]]), [[0, 0], [0, 1], [1, 0], [0, 0]]
    mdp = MDP(P, R, 1.0, [1, 0, 0, 0], [3], ["start", "after 0", "after 1", "end"])
    return _with_logistic_policy(mdp, 1, [0, 1, 2])


def two_state_chain(a: float = 0.01, b: float = 0.03, gamma: float | None = None) -> Example:
    """A machine that is on or off, with one action.

    "On" pays 1 and is left with probability ``a``. "Off" pays 0 and is left with probability ``b``.
    """
    P = [[[1 - a, a]], [[b, 1 - b]]]
    return _with_tabular_policy(MDP(P, [[1], [0]], gamma, state_names=["on", "off"], action_names=["wait"]))


def invest(epsilon: float = 0.01, gamma: float = 0.9) -> Example:
    """An investment, on which discounting and average reward disagree. ``pi(invest) = sigma(theta)``.

    When poor, "stay" pays 1, and "invest" pays 0 and leads to riches with probability ``epsilon``.
    When rich, either action pays 3 and leads back with probability ``epsilon``. The start is poor.
    """
    P = [[[1, 0], [1 - epsilon, epsilon]], [[epsilon, 1 - epsilon]] * 2]
    mdp = MDP(P, [[1, 0], [3, 3]], gamma, [1, 0], None, ["poor", "rich"], ["stay", "invest"])
    return _with_logistic_policy(mdp, 1, [0])


def sticky_chain(switch: float = 0.1, gamma: float = 0.5) -> Example:
    """A symmetric :func:`two_state_chain`, on which Markov noise biases constant-step TD.

    It goes with ``ONE_TWO_FEATURES``.
    """
    return two_state_chain(switch, switch, gamma)


def access_control(servers: int = 10, release: float = 0.06) -> Example:
    """Sutton and Barto's access-control queue (Example 10.2), for average reward.

    State ``4 * free + k`` has ``free`` idle servers and, at the head of the queue, a customer who pays
    ``2 ** k``. In one step, in this order:

    1. the customer is rejected, or accepted, which pays and takes a server (unavailable if none is idle);
    2. each busy server, the one just taken included, becomes idle with probability ``release``;
    3. the next customer's ``k`` is drawn uniformly from 0 to 3.

    All servers are idle at the start.
    """
    P, R = np.zeros((servers + 1, 4, 2, servers + 1, 4)), np.zeros((servers + 1, 4, 2))
    for free, accept in np.ndindex(servers + 1, 2):
        busy = servers - free + accept
        for freed in range(busy + 1 if free >= accept else 0):
            probability = comb(busy, freed) * release**freed * (1 - release) ** (busy - freed)
            P[free, :, accept, free - accept + freed] = probability / 4
    R[1:, :, 1], R[0, :, 1] = [1, 2, 4, 8], -np.inf
    names = [f"{free} free, pays {2**k}" for free, k in np.ndindex(servers + 1, 4)]
    S = len(names)
    start = (np.arange(S) >= S - 4) / 4
    return _with_tabular_policy(
        MDP(P.reshape(S, 2, S), R.reshape(S, 2), None, start, None, names, ["reject", "accept"])
    )


def boyan_chain(gamma: float = 1.0) -> Example:
    """Boyan's chain of states 0 to 12, with one action. It starts in 12 and terminates in 0.

    From ``s >= 2`` the next state is ``s - 1`` or ``s - 2`` with equal probability, and the reward is -3.
    From 1 it is 0, with the reward -2. At ``gamma = 1``, ``v(s) = -2 s``, which ``BOYAN_FEATURES`` represent
    exactly with the weights (-24, -16, -8, 0).
    """
    rows = [(s, "next", s - step, 1 / 2, -3) for s in range(2, 13) for step in (1, 2)]
    return _with_tabular_policy(
        MDP.from_transitions([*rows, (1, "next", 0, 1, -2)], gamma, start={12: 1}, terminal=[0])
    )


#: The features ``phi[13, 4]`` for :func:`boyan_chain`: one-hot in states 12, 8, 4 and 0, and linear between.
BOYAN_FEATURES = make_read_only(np.maximum(1 - abs(np.arange(13)[:, None] - [12, 8, 4, 0]) / 4, 0))


def garnet(
    n_states: int = 30, n_actions: int = 4, branching: int = 2, gamma: float | None = 0.9, seed: int = 0
) -> Example:
    """A random sparse MDP of the Garnet family, which is the same for the same ``seed``.

    Each state-action pair has ``branching`` distinct next states, drawn uniformly. Their probabilities are
    uniform on the simplex, and the pair's reward is a fixed draw from the standard normal distribution.
    """
    S, A = validate_integer("n_states", n_states, 1), validate_integer("n_actions", n_actions, 1)
    branching = validate_integer("branching", branching, 1, S)
    require_memory("This Garnet model", 120 * S * A * branching)
    rng = np.random.default_rng(seed)
    next_states = np.concatenate([rng.choice(S, branching, replace=False) for _ in range(S * A)])
    probabilities = rng.dirichlet(np.ones(branching), S * A).ravel()
    P = sparse.coo_array((probabilities, (np.arange(S * A).repeat(branching), next_states)), (S * A, S))
    return _with_tabular_policy(MDP(P, rng.normal(size=(S, A)), gamma))


def token_tree(
    n_prompts: int = 2,
    n_tokens: int = 2,
    length: int = 3,
    reward: Callable[[int, tuple[int, ...]], float] | None = None,
    stop_token: int | None = None,
    start: ArrayLike | None = None,
) -> Example:
    """Text generation as an undiscounted MDP: a state is a prompt and a prefix, and an action is a token.

    States 0 to ``n_prompts - 1`` are the prompts, longer prefixes follow, and the last state is terminal.

    :param length: the number of tokens at which a response ends, unless ``stop_token`` ends it sooner.
    :param reward: ``reward(prompt, tokens)``, paid on the last token. By default it is 1 if the tokens sum to
        the prompt's index, and otherwise 0.
    :param start: the probability of each prompt; by default uniform.
    """
    n_prompts, n_tokens = (
        validate_integer("n_prompts", n_prompts, 1),
        validate_integer("n_tokens", n_tokens, 1),
    )
    length = validate_integer("length", length, 1, 1000)
    if stop_token is not None:
        validate_integer("stop_token", stop_token, 0, n_tokens - 1)
    width = n_tokens - (stop_token is not None)
    state_count = n_prompts * sum(width**depth for depth in range(length))
    require_memory("This token tree", min(state_count, 10**30) * n_tokens * (400 + 10 * length))
    prefixes: list[tuple[int, tuple[int, ...]]] = [(prompt, ()) for prompt in range(n_prompts)]
    next_states, R = np.full((state_count + 1, n_tokens), state_count), np.zeros((state_count + 1, n_tokens))
    for state, token in np.ndindex(state_count, n_tokens):
        prompt, tokens = prefixes[state][0], (*prefixes[state][1], token)
        if token == stop_token or len(tokens) == length:
            R[state, token] = reward(prompt, tokens) if reward else sum(tokens) == prompt
        else:
            next_states[state, token] = len(prefixes)
            prefixes.append((prompt, tokens))
    P = sparse.eye_array(state_count + 1, format="csr")[next_states.ravel()]
    start = (
        np.full(n_prompts, 1 / n_prompts) if start is None else to_finite_array("start", start, (n_prompts,))
    )
    names = [" ".join([f"{prompt}:", *map(str, tokens)]) for prompt, tokens in prefixes]
    start = np.pad(start, (0, state_count + 1 - n_prompts))
    return _with_tabular_policy(MDP(P, R, 1.0, start, [state_count], [*names, "end"]))
