"""The built-in update rules. Each is a plain function of the form that you can write yourself.

``p`` holds a run's parameters, memory and constants, ``x`` is one transition, and ``alpha`` and ``beta`` are
the step sizes. On policy ``x.rho`` is 1. Pass a rule to ``simulate`` or ``MeanField`` as ``rule=``. A
citation names the source of a rule's idea, which may have no ρ or no actor.
"""

from collections.abc import Callable

import numpy as np

from acbook.models.rule_protocols import Parameters, Rule, Transition
from acbook.models.validation import Array


def _declare_defaults[R: Rule](
    memory: dict[str, str | float] | None = None, critic: str | None = None, **constants: float
) -> Callable[[R], R]:
    """Give a rule its default memory and constants, and the kind of critic that it needs."""

    def attach_defaults(rule: R) -> R:
        vars(rule).update(memory=memory or {}, constants=constants, critic=critic)
        return rule

    return attach_defaults


def td_error(p: Parameters, x: Transition) -> float | Array:
    """δ = R + γ v(S') − v(S)."""
    return x.reward + x.gamma * (p.w @ x.phi_next) - p.w @ x.phi


def td(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """θ += α ρ δ ψ and w += β ρ δ φ. Sutton and Barto (2018), section 13.5."""
    delta = td_error(p, x)
    p.theta += alpha * x.rho * delta * x.psi
    p.w += beta * x.rho * delta * x.phi


@_declare_defaults({"z_theta": "theta", "z_w": "w"}, actor_trace=0.9, critic_trace=0.9)
def traces(
    p: Parameters, x: Transition, alpha: float, beta: float, weights: tuple[float, float] | None = None
) -> None:
    """z = ρ (γλ z + ψ) and θ += α δ z; likewise w. Sutton and Barto (2018), section 13.5."""
    actor_weight, critic_weight = weights or (x.weight * x.gamma_t, x.weight)  # 1 by default
    delta = td_error(p, x)
    p.z_theta = x.rho * x.carry * p.actor_trace * p.z_theta + x.rho * actor_weight * x.psi
    p.z_w = x.rho * x.carry * p.critic_trace * p.z_w + x.rho * critic_weight * x.phi
    p.theta += alpha * delta * p.z_theta
    p.w += beta * delta * p.z_w


@_declare_defaults({"z_theta": "theta", "z_w": "w", "follow_on": 0}, actor_trace=0, critic_trace=0)
def emphatic(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """Weight the updates by F = i + γ ρ_prev F. Sutton, Mahmood and White (2016)."""
    follow_on = x.weight + x.carry * p.follow_on
    emphasis = p.critic_trace * x.weight + (1 - p.critic_trace) * follow_on
    p.follow_on = x.rho * follow_on
    traces(p, x, alpha, beta, weights=(follow_on, emphasis))


@_declare_defaults(critic="sarsa")
def sarsa(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """θ += α (q(S, A) − E q(S, ·)) ψ and w += β δ φ. Sutton and Barto (2018), section 10.1."""
    delta = td_error(p, x)  # φ belongs to (S, A), and φ' to (S', A')
    p.theta += alpha * x.rho * (p.w @ x.phi - p.w @ x.phi_mean) * x.psi
    p.w += beta * x.rho * delta * x.phi


def fit_returns(p: Parameters, x: Transition, beta: float) -> None:
    """w += β (G − wᵀψ) ψ, online: each reward multiplies the sum of the scores so far."""
    p.scores = x.carry * p.scores + x.psi
    p.w += beta * x.reward * p.scores - beta * (p.w @ x.psi) * x.psi


@_declare_defaults({"scores": "theta"}, critic="compatible")
def compatible(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """θ += α ψ ψᵀw, with w fitted to returns. Sutton, McAllester, Singh and Mansour (2000)."""
    p.theta += alpha * (p.w @ x.psi) * x.psi
    fit_returns(p, x, beta)


@_declare_defaults(critic="compatible")
def compatible_td(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """θ += α ψ ψᵀw, with w learned by TD on φ = ψ. After Konda and Tsitsiklis (2000)."""
    p.theta += alpha * x.rho * (p.w @ x.psi) * x.psi
    p.w += beta * x.rho * td_error(p, x) * x.phi


@_declare_defaults({"scores": "theta"}, critic="compatible")
def natural(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """θ += α w, since the compatible w is the natural gradient over Z. Kakade (2001)."""
    p.theta += alpha * p.w
    fit_returns(p, x, beta)


def learn_gain(p: Parameters, x: Transition, beta: float) -> None:
    """Subtract the gain estimate from the reward, and update that estimate by k β ρ δ."""
    x.reward = x.reward - p.gain
    p.gain += p.gain_rate * beta * x.rho * td_error(p, x)


def differential(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """TD with δ = R − gain + v(S') − v(S). Sutton and Barto (2018), section 13.6."""
    learn_gain(p, x, beta)
    td(p, x, alpha, beta)


@_declare_defaults(tau=0.01)
def entropy_bonus(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """θ += α (ρ δ ψ + τ ∇H(π(·|S))); the critic ignores the bonus. Mnih et al. (2016)."""
    td(p, x, alpha, beta)
    p.theta += alpha * p.tau * x.entropy_gradient


@_declare_defaults({"u": "w"}, k=1)
def tdc(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """w += β ρ (δ φ − γ φ' φᵀu) and u += k β (ρ δ − φᵀu) φ. Sutton et al. (2009)."""
    delta, predicted_delta = td_error(p, x), p.u @ x.phi
    p.theta += alpha * x.rho * delta * x.psi
    p.w += beta * x.rho * (delta * x.phi - x.gamma * predicted_delta * x.phi_next)
    p.u += p.k * beta * (x.rho * delta - predicted_delta) * x.phi


@_declare_defaults({"u": "w"}, k=1)
def gtd2(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """w += β ρ (φ − γ φ') φᵀu and u += k β (ρ δ − φᵀu) φ. Sutton et al. (2009)."""
    delta, predicted_delta = td_error(p, x), p.u @ x.phi
    p.theta += alpha * x.rho * delta * x.psi
    p.w += beta * x.rho * predicted_delta * (x.phi - x.gamma * x.phi_next)
    p.u += p.k * beta * (x.rho * delta - predicted_delta) * x.phi


@_declare_defaults({"w_target": "w"}, k=0.1)
def target_network(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """Bootstrap from a moving average of w with the rate k β. Lillicrap et al. (2016)."""
    delta = x.reward + x.gamma * (p.w_target @ x.phi_next) - p.w @ x.phi
    p.w_target += p.k * beta * (p.w - p.w_target)
    p.theta += alpha * x.rho * delta * x.psi
    p.w += beta * x.rho * delta * x.phi


@_declare_defaults(epsilon=0.2)
def clipped_ratio(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """θ += α ∇ min(ρ δ, clip(ρ, 1 − ε, 1 + ε) δ). Schulman et al. (2017)."""
    delta = td_error(p, x)
    clipped = np.where(delta > 0, x.rho > 1 + p.epsilon, x.rho < 1 - p.epsilon)
    td(p, x, alpha * (1 - clipped), beta)


@_declare_defaults({"m": "theta", "v": "theta", "mass1": 0, "mass2": 0}, b1=0.9, b2=0.999, eps=1e-8)
def adam(p: Parameters, x: Transition, alpha: float, beta: float) -> None:
    """θ += α m / (√v + eps), for moving averages of ρ δ ψ and its square. Kingma and Ba (2015)."""
    delta = td_error(p, x)
    g = x.rho * delta * x.psi
    p.m = p.b1 * p.m + (1 - p.b1) * g
    p.v = p.b2 * p.v + (1 - p.b2) * g**2
    p.mass1 = p.b1 * p.mass1 + (1 - p.b1)  # 1 − b1^t, the bias correction
    p.mass2 = p.b2 * p.mass2 + (1 - p.b2)
    p.theta += alpha / p.mass1 * p.m / (np.sqrt(p.v * (1 / p.mass2)) + p.eps)
    p.w += beta * x.rho * delta * x.phi
