"""The mean field of a rule in 150-digit arithmetic: the rule runs as plain Python with tiny step sizes."""

from types import SimpleNamespace

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 150
for _name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos"):  # NumPy calls these methods
    setattr(mp.mpf, _name, lambda x, name=_name: getattr(mp, name)(x))
STEP_SIZE, INCREMENT = mp.mpf("1e-60"), mp.mpf("1e-25")
to_mp = np.vectorize(mp.mpf, otypes=[object])


def solve(A, b):
    return np.array(mp.lu_solve(mp.matrix(A.tolist()), mp.matrix(list(b))).T.tolist()[0])


class RuleOracle:
    """For restart sampling and a state-value critic. A point is theta, ``w`` and then each memory."""

    def __init__(self, mdp, policy, rule, critic=None, memory=None, behaviour=None):
        (S, A), K = mdp.R.shape, policy.n_params
        self.mdp, self.rule, self.K = mdp, rule, K
        self.behaviour = None if behaviour is None else to_mp(behaviour)
        self.features = to_mp(np.eye(K).reshape(S, A, K) if policy.features is None else policy.features)
        self.offset = 0 if policy.offset is None else to_mp(policy.offset)
        self.phi = to_mp((np.eye(S) if critic is None else np.array(critic)) * ~mdp.is_terminal[:, None])
        self.shapes = {
            "theta": (K,),
            "w": self.phi.shape[1:],
            **{k: np.shape(x) for k, x in (memory or {}).items()},
        }

    def build_parameters(self, point):
        parts = np.split(point.copy(), np.cumsum([int(np.prod(shape)) for shape in self.shapes.values()]))
        return SimpleNamespace(
            **{k: x if shape else x[0] for (k, shape), x in zip(self.shapes.items(), parts, strict=False)}
        )

    def compute_field(self, point):
        mdp, point = self.mdp, to_mp(point)
        pi = np.exp(self.features @ point[: self.K] + self.offset)
        pi /= pi.sum(axis=1, keepdims=True)
        psi = self.features - (pi[..., None] * self.features).sum(axis=1, keepdims=True)
        pi_b = pi if self.behaviour is None else self.behaviour
        P = (pi_b[..., None] * to_mp(mdp.P)).sum(axis=1) * ~mdp.is_terminal
        d = solve(np.eye(mdp.n_states) - mdp.gamma * P.T, mdp.start)
        log_pi = np.log(pi)
        entropy_gradients = -((pi * log_pi)[..., None] * psi).sum(axis=1)
        field = 0 * point
        _, next_states, probabilities, rewards = mdp.outcomes
        for pair, s_next, probability, reward in zip(
            mdp.outcomes.pair, next_states, probabilities, rewards, strict=True
        ):
            s, a = divmod(pair, mdp.n_actions)
            x = SimpleNamespace(
                state=s,
                action=a,
                next_state=s_next,
                reward=mp.mpf(reward),
                gamma=mp.mpf(mdp.gamma * ~mdp.is_terminal[s_next]),
                phi=self.phi[s],
                phi_next=self.phi[s_next],
                psi=psi[s, a],
                rho=pi[s, a] / pi_b[s, a],
                log_pi=log_pi[s, a],
                entropy=-pi[s] @ log_pi[s],
                entropy_gradient=entropy_gradients[s],
            )
            self.rule(p := self.build_parameters(point), x, STEP_SIZE, STEP_SIZE)
            update = (np.hstack([getattr(p, name) for name in self.shapes]) - point) / STEP_SIZE
            field += update * (d[s] / d.sum() * pi_b[s, a] * probability)
        return field

    def compute_jacobian(self, point):
        point, increments = to_mp(point), to_mp(np.eye(len(point))) * INCREMENT
        return np.array(
            [self.compute_field(point + h) - self.compute_field(point - h) for h in increments]
        ).T / (2 * INCREMENT)
