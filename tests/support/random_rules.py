"""Seeded random update rules, generated as source so that a failure can be read."""

import numpy as np
from random_models import build_random_mdp

import acbook as ac

# Types: f a float, i an integer, b a boolean, W a vector like w, T one like theta, and V either of those.
# Values stay moderate, and comparisons are between unrelated floats, so that rounding cannot change them.
LEAVES = {
    "f": "x.reward x.gamma x.rho x.log_pi x.entropy alpha beta p.c p.k p.w[x.state] p.theta[-1] 0.37 (-1.5)",
    "i": "x.state x.action x.next_state",
    "b": "(x.state==x.next_state) (x.action!=0) (x.state>=2) (x.gamma==0) x.terminated",
    "W": "p.w p.u x.phi x.phi_next (x.phi-x.phi_next) (x.phi_next*x.reward+x.phi) ramp_w",
    "T": "p.theta p.m x.psi x.psi x.entropy_gradient ramp_theta",
}
TEMPLATES = {
    "f": """({f}+{f}) ({f}-{f}) ({f}*{f}) (-{f}) abs({f}) np.tanh({f}) ({f}*{i}) ({i}/3) ({b}*{f})
        np.exp(np.tanh({f})) np.log(1+{f}**2) np.sqrt(1+abs({f})) ({f}/(2+np.tanh({f})))
        np.where({b},{f},{i}) np.where({i},1.,0.) np.minimum({f},{i}) np.maximum({f},{f})
        np.clip({f},-0.5,p.k) ((1.5+np.tanh({f}))**np.tanh({f})) (np.tanh({f})**3) (0.5*({i}+1))
        ({W}@{W}) ({T}@{T}) np.sum({W}) {T}.mean() np.linalg.norm({W}) np.max({T}) {W}.min()
        np.sin({f}) np.log1p(abs({f})) np.expm1(np.tanh({f})) {T}.var() np.sqrt(1+np.std({W}))
        (p.u+{W})[x.next_state%len(p.w)] (x.psi*{T})[x.action%len(p.theta)] (np.sum({W}>0.1234)*1.0)""",
    "i": "({i}+{i}) ({i}-3) ({i}*{i}) ({i}//2) ({i}%3) abs({i}) ({b}+{i}) np.where({b},{i},-2) ({i}**2)",
    "b": "np.less({f},0.1234) ({i}<={i}) ({i}=={i}) ({b}&{b}) ({b}|{b}) (~{b}) ({b}+{b}) ({b}*{b})",
    "V": """({V}+{V}) ({V}-{V}) ({V}*{V}) ({f}*{V}) ({f}*{V}) ({V}*{i}) ({b}*{V}) ({V}+{f}) (-{V})
        ({V}/(2+np.tanh({V}))) ({V}/(1+abs({f}))) np.tanh({V}) abs({V}) ({V}**2) np.clip({V},-0.2,0.3)
        np.where({b},{V},0) np.where({b},{V},{V}) np.where({V}>0.1234,{V},{f}) np.maximum({V},{f})
        (1.0*({V}<0.1234)) {V}.copy() np.zeros_like({V}) np.ones_like({V}) np.exp(np.tanh({V}))
        np.cos({V}) np.log1p({V}**2)""",
}
STATEMENTS = [
    *["p.w += 0.1*{W}", "p.u -= 0.1*{W}", "p.theta += 0.1*{T}", "p.m += 0.1*{T}"] * 2,
    *[
        "p.w = np.tanh({W})",
        "p.u = 0.5*{W}",
        "p.m = 0.5*{T}",
        "p.theta = np.tanh({T})",
        "p.u *= np.tanh({f})",
    ],
    *[
        "p.c = np.tanh({f})",
        "p.c += {b}",
        "p.c = 1.0*{i}",
        "p.w[x.state%len(p.w)] += 0.1*{f}",
        "p.m[0] = {f}",
    ],
    *["p.u, p.w = p.w, p.u", "p.u[:] = np.tanh({W})", "old = p.w; p.w += 0.1*{W}; p.u += 0.1*old"],
    *["p.u[x.next_state%len(p.u)] = p.c; p.c += 0.1", "p.m[x.action%len(p.m)] = p.u[0]; p.u = 0.5*{W}"],
    *["x.psi *= np.tanh({f})", "p.theta[x.action%len(p.theta)] = np.tanh({f})"],
]


def _expand_template(template, depth, rng):
    class Placeholders:
        def __getitem__(self, kind):
            if depth == 0 or rng.random() < 0.25:
                return rng.choice(LEAVES[kind].split()).replace("p.w[x.state]", "p.w[x.state%len(p.w)]")
            return _expand_template(
                rng.choice(TEMPLATES.get(kind, TEMPLATES["V"]).split()).replace("{V}", f"{{{kind}}}"),
                depth - 1,
                rng,
            )

    return template.format_map(Placeholders())


def generate_random_rule(seed):
    """Return a rule, its source, a model and keywords. Vector lengths span the unrolling limit."""
    rng = np.random.default_rng(seed)
    S, A, K, m = (rng.choice(sizes) for sizes in ([3, 11], [2, 3, 10], [1, 4, 11, 19], [1, 4, 11, 35]))
    mdp = build_random_mdp(seed, S, A, terminal=rng.integers(2), unavailable=rng.integers(2))
    policy = ac.Softmax.tabular(mdp) if rng.random() < 0.6 else ac.Softmax(rng.normal(size=(S, A, K)) / 3)
    critic = None if rng.random() < 0.6 else rng.normal(size=(S, m)) / 3
    K, m = policy.n_params, S if critic is None else m
    source = "\n    ".join(
        [
            "def rule(p, x, alpha, beta):",
            *(_expand_template(rng.choice(STATEMENTS), 3, rng) for _ in range(5)),
        ]
    )
    namespace = {"np": np, "ramp_w": np.linspace(-1, 1.1, m), "ramp_theta": np.linspace(0.9, -1, K)}
    exec(source, namespace)
    choices = {
        "critic": critic,
        "w": rng.normal(size=m),
        "memory": {"u": rng.normal(size=m), "m": rng.normal(size=K), "c": 0.3},
        "constants": {"k": 0.8},
        "behaviour": policy.probabilities(rng.normal(size=K), mdp) if rng.random() < 0.5 else None,
        "box": (-0.6, 0.7) if rng.random() < 0.3 else None,
    }
    return namespace["rule"], source, (mdp, policy, rng.uniform(-0.6, 0.7, K)), choices
