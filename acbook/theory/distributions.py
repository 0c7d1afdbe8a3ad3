"""The distribution of the states that a method samples, their weights, and the chain's mixing time."""

import math
from collections import deque
from typing import Literal, NamedTuple, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csgraph, linalg

from acbook import limits
from acbook._numerics.least_squares import TINY
from acbook._numerics.resolvent import ResolventSolver
from acbook.exact import chain
from acbook.models import MDP, Softmax, graphs
from acbook.models.choices import Choices, Correction, Sampling
from acbook.models.validation import Array, NoAnswer, validate_number, validate_option
from acbook.theory.divergence import mask_diverged_runs
from acbook.theory.structure import require_dense_size
from acbook.theory.td_solver import build_td_solver


class FollowOn(NamedTuple):
    """The long-run ``E[F]`` and ``E[F^2]`` of the follow-on trace; the second is finite if ``radius < 1``."""

    mean: float
    second_moment: float
    radius: float


class FollowOnChoices(TypedDict, total=False):
    """The keywords that an emphatic method takes."""

    sampling: Sampling
    state_weights: ArrayLike | None
    correction: Correction
    actor_trace: float
    critic_trace: float


@mask_diverged_runs
def state_law(mdp: MDP, policy: Softmax, theta: ArrayLike, **choices: Unpack[Choices]) -> Array:
    """The long-run distribution ``[..., S]`` of the sampled state: ``d`` under restarts, ``nu`` on a single
    trajectory, and ``d_b`` given a ``behaviour``."""
    choices.setdefault("correction", "none")
    return build_td_solver(mdp, policy, theta, **choices).state_distribution


@mask_diverged_runs
def update_weights(mdp: MDP, policy: Softmax, theta: ArrayLike, **choices: Unpack[Choices]) -> Array:
    """The weight ``xi[..., S]`` of each state in the actor's expected update.

    It is the state distribution times ``state_weights``, with ``gamma ** t`` under discounted ``Episodes``.
    Under ``correction="emphatic"`` it is ``m = (d_b i) (I - gamma P_pi)^-1``, with the interest ``i``.
    """
    return build_td_solver(mdp, policy, theta, **choices).actor_weights


@mask_diverged_runs
def occupancy_ratios(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    behaviour: ArrayLike,
    sampling: Sampling = "restart",
    towards: Literal["restart", "unbroken"] = "restart",
) -> Array:
    """``d / d_b``, or ``nu / d_b`` if ``towards="unbroken"``; ``sampling`` says how the data are drawn.

    The ratio is 0 in a state where both distributions are 0.
    """
    validate_option("towards", towards, "restart", "unbroken")
    target = state_law(mdp, policy, theta, sampling=towards)
    sampled = state_law(mdp, policy, theta, behaviour=behaviour, sampling=sampling)
    if (uncovered := (target > 0) & (sampled < 1e10 * TINY)).any():
        index = np.argwhere(uncovered)[0]
        raise NoAnswer(
            f"The policy visits state {mdp.state_names[index[-1]]!r}, whose probability under behaviour and "
            f"sampling {'underflows in float64' if sampled[*index] else 'is 0'}."
        )
    return target / np.where(sampled > 0, sampled, 1)


def follow_on_moments(
    mdp: MDP, policy: Softmax, theta: ArrayLike, behaviour: ArrayLike, **choices: Unpack[FollowOnChoices]
) -> FollowOn:
    """The moments of ``F = i(S) + gamma rho F_previous``.

    With ``Q = gamma^2 sum_a (pi^2 / pi_b) P``, ``E[F^2]`` is the sum of ``(2 i m - i^2 d_b) (I - Q)^-1``, and
    ``radius`` is the spectral radius of ``Q``. Under restarts ``Q`` has ``gamma`` instead of ``gamma^2``.
    """
    validate_option("correction", choices.setdefault("correction", "emphatic"), "emphatic")
    model = build_td_solver(mdp, policy, theta, None, False, behaviour=behaviour, **choices)
    i, m, updated = model.structure.interest, model.actor_weights, model.structure.updated
    if model.structure.sampling == "iid":
        raise ValueError("The follow-on trace needs a trajectory: sampling must be 'restart' or 'unbroken'.")
    require_dense_size("The follow-on trace's second moment", mdp.n_states)
    decay = model.gamma if model.structure.sampling == "restart" else model.gamma**2
    ratio_weighted_pi = model.pi**2 / np.where(model.pi_b > 0, model.pi_b, 1)
    Q = decay * chain.build_policy_chain(mdp, ratio_weighted_pi, dense=True)[np.ix_(updated, updated)]
    radius = _compute_spectral_radius(Q)
    if radius > 1 - 1e-11:  # which is 1, to rounding
        return FollowOn(float(m.sum()), math.inf, radius)
    if radius > 1 - 1e-9:
        raise NoAnswer(f"The follow-on trace's radius {radius!r} is too close to 1 for float64.")
    source = (i * (2 * m - i * model.state_distribution))[updated]
    return FollowOn(float(m.sum()), float(ResolventSolver(Q, 1).solve(source, transpose=True).sum()), radius)


def _compute_spectral_radius(Q: Array) -> float:
    """Bisect for the least ``r`` at which ``r I - Q`` has positive pivots, for ``Q >= 0``.

    An eigenvalue solver is inaccurate where ``Q`` is far from normal, as on a long corridor.
    """
    components = csgraph.connected_components(Q > 0, connection="strong")[1]
    blocks = sparse.csc_array(Q * (components[:, None] == components))
    low, high = blocks.sum(axis=1).min(), blocks.sum(axis=1).max()
    while high - low > 1e-12 * high:
        r = (low + high) / 2
        try:
            LU = linalg.splu(r * sparse.eye_array(len(Q), format="csc") - blocks, "MMD_AT_PLUS_A", 0)
            is_above = np.array_equal(LU.perm_r, LU.perm_c) and (LU.U.diagonal() > 0).all()
        except RuntimeError:  # singular, so r is an eigenvalue
            is_above = False
        low, high = (low, r) if is_above else (r, high)
    return float(high)


def mixing_time(mdp: MDP, policy: Softmax, theta: ArrayLike, distance: float = 0.25) -> float:
    """The least ``t`` with ``max_s TV(P_pi^t(s, .), nu) <= distance``, over the reachable states.

    Episodes restart from the initial-state distribution. It is ``inf`` for a periodic chain.
    """
    model = build_td_solver(mdp, policy, theta, None, False, objective="average")
    distance, reachable = validate_number("distance", distance, 1) + 1e-12, model.structure.reachable
    require_dense_size("The mixing time", mdp.n_states)
    nu = model.state_distribution[reachable]
    P = chain.build_reset_chain(mdp, chain.build_policy_chain(mdp, model.pi, dense=True))
    P = P[np.ix_(reachable, reachable)]

    def is_mixed(power: Array) -> bool:
        return bool(abs(power - nu).sum(axis=1).max() / 2 <= distance)

    depth = graphs.count_steps_to(P, np.arange(len(P)) == nu.argmax())
    state, next_state = np.nonzero(P * (nu > 0)[:, None])
    period = np.gcd.reduce((depth[next_state] + 1 - depth[state]).astype(int))
    if distance < 1 - 1 / period:
        return math.inf
    step_count, product = 0, np.eye(len(P))
    if is_mixed(product):
        return 0
    powers = deque([(1, P)], maxlen=30)  # earlier ones would change only the ninth digit
    max_squarings = min(limits.MAX_SQUARINGS, max(50, 4 * 10**11 // len(P) ** 3))
    while not is_mixed(P):
        if powers[-1][0] >= 2**max_squarings:
            raise NoAnswer(f"The chain takes over 2^{max_squarings} steps to mix.")
        P = P @ P
        P /= P.sum(axis=1, keepdims=True)
        powers.append((2 * powers[-1][0], P))
    for exponent, power in reversed(powers):  # the distance never grows with t, so bisect
        if not is_mixed(candidate := product @ power):
            step_count, product = step_count + exponent, candidate
    return step_count + 1 if step_count < 2**29 else float(step_count)
