"""Run a rule on plain NumPy values, one step at a time, on the transitions that ``simulate`` sampled."""

from types import SimpleNamespace

import numpy as np

import acbook as ac

RECORDED_FIELDS = ("state", "action", "reward", "next_state", "gamma")


def create_assignment_rule(name, compute_value):
    """Return the rule ``p.<name> = compute_value(p, x)``."""
    return lambda p, x, alpha, beta: setattr(p, name, compute_value(p, x))


def create_plain_transition(mdp, policy, theta, fields, critic=None, behaviour=None):
    """Return ``x``, computed from dense arrays. This shares no code with the compiler."""
    s, a, s_next = (np.int64(fields[name]) for name in ("state", "action", "next_state"))
    pi, psi = policy.probabilities(theta, mdp)[s], policy.score(theta, mdp)[s]
    phi = np.eye(mdp.n_states) if critic is None else np.array(critic) * ~mdp.is_terminal[:, None]
    log_pi = np.log(np.where(pi > 0, pi, 1))
    return SimpleNamespace(
        state=s,
        action=a,
        next_state=s_next,
        reward=fields["reward"],
        gamma=fields["gamma"],
        terminated=mdp.is_terminal[s_next],
        phi=phi[s].copy(),
        phi_next=phi[s_next].copy(),
        psi=psi[a].copy(),
        rho=np.float64(1 if behaviour is None else pi[a] / behaviour[s, a]),
        log_pi=log_pi[a],
        entropy=-pi @ log_pi,
        entropy_gradient=-(pi * log_pi) @ psi,
    )


def assert_as_plain_numpy(rule, mdp, policy, theta, *, backend, steps=4, runs=2, memory=None, **choices):
    """Assert that each step of each run equals the rule applied to that step's initial values."""
    memory, constants = memory or {}, choices.get("constants", {})

    def record_and_apply(p, x, alpha, beta):
        for name in RECORDED_FIELDS:
            setattr(p, f"recorded_{name}", getattr(x, name))
        rule(p, x, alpha, beta)

    all_memory = memory | {f"recorded_{name}": 0 for name in RECORDED_FIELDS}
    arguments = {"alpha": 0.3, "beta": 0.7, "steps": steps, "runs": runs, "backend": backend} | choices
    result = ac.simulate(mdp, policy, theta, rule=record_and_apply, memory=all_memory, **arguments)
    histories = {"theta": result.theta, "w": result.w, **{name: result.memory[name] for name in memory}}
    for run, t in np.ndindex(runs, steps):
        p = SimpleNamespace(**{name: history[run, t].copy() for name, history in histories.items()})
        vars(p).update({name: np.float64(value) for name, value in constants.items()})
        fields = {name: result.memory[f"recorded_{name}"][run, t + 1] for name in RECORDED_FIELDS}
        x = create_plain_transition(
            mdp, policy, p.theta, fields, choices.get("critic"), choices.get("behaviour")
        )
        with np.errstate(all="ignore"):
            rule(p, x, np.float64(0.3), np.float64(0.7))
        if choices.get("box"):
            p.theta = np.clip(p.theta, *choices["box"])
        for name, history in histories.items():
            np.testing.assert_allclose(history[run, t + 1], getattr(p, name), 1e-9, 1e-11, err_msg=name)
    return result
