"""One call of the sampled algorithm for every choice, with its mean field from dense matrices."""

from dataclasses import dataclass, field

import numpy as np
from random_models import build_random_mdp

import acbook as ac


@dataclass
class SamplingCase:
    choices: dict = field(default_factory=dict)
    n_actions: int = 3
    terminal: int = 0
    unavailable: int = 0
    gamma: float = 0.7
    n_params: int | None = None  # None is tabular
    n_features: int | None = None

    def build(self):
        """The model, the policy, theta, and the keywords of the call."""
        rng = np.random.default_rng(7)
        S, A = 5, self.n_actions
        mdp = build_random_mdp(3, S, A, self.gamma, terminal=self.terminal, unavailable=self.unavailable)
        policy = ac.Softmax.tabular(mdp)
        if self.n_params:
            features = rng.normal(size=(S, A, self.n_params)) / np.sqrt(self.n_params)
            policy = ac.Softmax(features, offset=rng.normal(size=(S, A)) / 2)
        theta = rng.normal(size=policy.n_params) / 2
        choices = dict(self.choices)
        critic, m = choices.get("critic"), self.n_features
        if critic == "sarsa":
            choices["critic"], m = (
                ac.Sarsa(rng.normal(size=(S, A, m)) / np.sqrt(m) if m else None),
                m or S * A,
            )
        elif isinstance(critic, ac.Compatible):
            m = policy.n_params
        elif m:
            choices["critic"] = rng.normal(size=(S, m)) / np.sqrt(m)
        choices["w"] = 2 * rng.normal(size=m or S)
        if choices.get("behaviour"):
            choices["behaviour"] = policy.probabilities(theta + rng.normal(size=len(theta)) / 2, mdp)
        if choices.get("state_weights"):
            choices["state_weights"] = rng.uniform(0.2, 2, S)
        if choices.get("sampling") == "iid":
            distribution = rng.uniform(0.1, 1, S) * ~mdp.is_terminal
            choices["sampling"] = ac.IID(distribution / distribution.sum())
        return mdp, policy, theta, choices


def build_off_policy_choices(correction, **extra_choices):
    return {"behaviour": True, "correction": correction, **extra_choices}


TRACES = {"actor_trace": 0.8, "critic_trace": 0.5}
CASES = {
    "tabular": SamplingCase(),
    "terminal": SamplingCase(terminal=1, unavailable=2),
    "undiscounted": SamplingCase(terminal=2, gamma=1, n_params=2),
    "linear": SamplingCase(n_params=2, n_features=2),
    "long-features": SamplingCase(n_params=11, n_features=10, terminal=1),
    "nine-actions": SamplingCase(n_actions=9),
    "many-actions": SamplingCase({"critic": "sarsa"}, n_actions=11, n_params=10, n_features=9, unavailable=3),
    "one-action": SamplingCase(n_actions=1, n_features=2),
    "unbroken": SamplingCase({"sampling": "unbroken"}, terminal=1),
    "iid": SamplingCase({"sampling": "iid"}, terminal=1),
    "restart-bug": SamplingCase({"sampling": "bootstrap-after-restart"}),
    "episodes": SamplingCase({"sampling": ac.Episodes(4)}, terminal=1),
    "cut-as-end": SamplingCase({"sampling": ac.Episodes(3, discounted=False, bootstrap=False)}),
    "average": SamplingCase({"objective": "average", "gain": 0.3}, terminal=1),
    "average-traces": SamplingCase({"objective": "average", "gain": 0.3, **TRACES}, n_features=2),
    "traces": SamplingCase(TRACES, terminal=1),
    "unbroken-traces": SamplingCase({"sampling": "unbroken", **TRACES}, n_params=2, n_features=2),
    "sarsa": SamplingCase({"critic": "sarsa", "critic_trace": 0.6}, terminal=1),
    "compatible": SamplingCase({"critic": ac.Compatible()}, n_params=2, terminal=1),
    "natural": SamplingCase({"critic": ac.Compatible(natural=True), "sampling": "unbroken"}),
    "compatible-td": SamplingCase({"critic": ac.Compatible("td")}, n_params=2),
    "uncorrected": SamplingCase(build_off_policy_choices("none")),
    "ratios": SamplingCase(build_off_policy_choices("ratios"), unavailable=2),
    "state-weights": SamplingCase(
        build_off_policy_choices("ratios", state_weights=True, **TRACES), n_features=2
    ),
    "emphatic": SamplingCase(build_off_policy_choices("emphatic", state_weights=True), terminal=1),
    "emphatic-unbroken": SamplingCase(
        build_off_policy_choices("emphatic", sampling="unbroken", critic_trace=0.5), n_features=2
    ),
    "replay": SamplingCase({"replay": 7, "correction": "ratios"}, terminal=1),
    "replay-behaviour": SamplingCase(build_off_policy_choices("ratios", replay=20), n_params=2),
}


def compute_mean_fields(mdp, policy, theta, choices):
    """The long-run mean of the actor's and the critic's update. It shares no code with ``acbook.theory``."""
    get, (S, A), eye = choices.get, mdp.R.shape, np.eye(mdp.n_states)
    pi, psi = policy.probabilities(theta, mdp), policy.score(theta, mdp)
    b, w, critic, mu = get("behaviour", pi), choices["w"], get("critic"), mdp.start
    target = b if get("correction") == "none" else pi
    average = get("objective") == "average"
    gamma, sampling = 1 if average else mdp.gamma, get("sampling", "unbroken" if average else "restart")
    r = np.where(mdp.available, mdp.R, 0) - get("gain", 0)
    P_continue = mdp.P * ~mdp.is_terminal
    if average:
        P_continue = P_continue + (mdp.P @ mdp.is_terminal)[..., None] * mu
    P_b, P_pi = (np.einsum("sa,sat->st", p, P_continue) for p in (b, target))
    survival = gamma if sampling in ("restart", "bootstrap-after-restart") else 1
    chain = survival * P_b + np.outer(1 - survival * P_b.sum(1), mu)
    distribution = np.linalg.lstsq(np.vstack([chain.T - eye, np.ones(S)]), np.eye(S + 1)[-1])[0]
    if isinstance(sampling, ac.IID):
        distribution = sampling.law

    def sum_along_trace(lam, per_pair):  # the expected sum of (gamma lam)^k per_pair(S_k, A_k)
        tail = np.linalg.solve(eye - gamma * lam * P_pi, (target * per_pair).sum(1))
        return per_pair + gamma * lam * P_continue @ tail

    def compute_mean_update(weights, vectors, per_pair):
        return np.einsum("s,sa,sak,sa->k", weights, target, vectors, per_pair)

    if isinstance(critic, ac.Sarsa | ac.Compatible):
        phi = psi if isinstance(critic, ac.Compatible) else critic.features
        phi = np.eye(S * A).reshape(S, A, -1) if phi is None else phi
        q = phi @ w
        error = sum_along_trace(get("critic_trace", 0), r + gamma * P_continue @ (pi * q).sum(1) - q)
        if getattr(critic, "target", None) == "return":
            error = sum_along_trace(1, r) - q
        actor = w if getattr(critic, "natural", False) else compute_mean_update(distribution, psi, q)
        return actor, compute_mean_update(distribution, phi, error)

    phi = eye if critic is None else critic
    v, phi = phi @ w, np.repeat(phi[:, None], A, 1)
    v_next = (
        gamma * P_continue @ v + (1 - gamma) * mu @ v
        if sampling == "bootstrap-after-restart"
        else P_continue @ v
    )
    delta = r + gamma * v_next - v[:, None]
    if isinstance(sampling, ac.Episodes):
        distributions = [mu @ np.linalg.matrix_power(P_b, t) for t in range(sampling.length)]
        deltas = [delta] * (sampling.length - 1) + [delta if sampling.bootstrap else r - v[:, None]]
        discount = gamma if sampling.discounted else 1
        actor = sum(
            discount**t * compute_mean_update(distributions[t], psi, deltas[t])
            for t in range(sampling.length)
        )
        critic_update = sum(map(compute_mean_update, distributions, [phi] * len(distributions), deltas))
        return actor / np.sum(distributions), critic_update / np.sum(distributions)
    for_actor = for_critic = distribution * get("state_weights", 1)
    lam = get("critic_trace", 0)
    if get("correction") == "emphatic":
        for_actor = np.linalg.solve((eye - gamma * P_pi).T, for_actor)
        for_critic = lam * for_critic + (1 - lam) * for_actor
    actor = compute_mean_update(for_actor, psi, sum_along_trace(get("actor_trace", 0), delta))
    return actor, compute_mean_update(for_critic, phi, sum_along_trace(lam, delta))
