"""The values that the keywords of a method can take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from numpy.typing import ArrayLike

from acbook.models.rule_protocols import Rule


@dataclass(frozen=True, eq=False)
class IID:
    """Sampling that draws an independent state from the distribution ``law[S]`` at every step."""

    law: ArrayLike


@dataclass(frozen=True)
class Episodes:
    """Sampling in episodes, which end in a terminal state or are truncated after ``length`` steps.

    :param length: the time limit; ``None`` never truncates.
    :param discounted: weight the actor's update by ``gamma ** t``, with t counted from the episode's start.
    :param bootstrap: use the next state's value at a truncation. ``False`` treats it as termination.
    """

    length: int | None = None
    discounted: bool = True
    bootstrap: bool = True


@dataclass(frozen=True, eq=False)
class Sarsa:
    """A critic of ``q``, tabular (``w[s * n_actions + a]``) or with ``features[S, A, m]``.

    Its target uses a new draw of the next action. The actor's update is ``(q(s, a) - E q(s, .)) psi``.
    """

    features: ArrayLike | None = None


@dataclass(frozen=True)
class Compatible:
    """The critic ``w @ psi(s, a)``, for which the actor's update is ``psi psi^T w``.

    :param target: ``"return"`` regresses on sampled returns; ``"td"``, TD(0), learns the myopic gradient.
    :param natural: update the actor by ``w`` itself.
    """

    target: Literal["return", "td"] = "return"
    natural: bool = False


Critic = ArrayLike | Sarsa | Compatible | None
Sampling = Literal["restart", "unbroken", "bootstrap-after-restart"] | IID | Episodes | ArrayLike | None
Box = tuple[ArrayLike, ArrayLike] | None
Objective = Literal["discounted", "average"]
Correction = Literal["none", "ratios", "emphatic"] | None


class Choices(TypedDict, total=False):
    """The keywords that describe a method, to ``simulate`` and to the theory alike."""

    #: ``"discounted"``, or ``"average"`` for the differential TD error.
    objective: Objective
    #: The estimate of the gain: its initial value, or its fixed value in an expected update.
    gain: ArrayLike | None
    #: The gain moves by ``gain_rate * beta * delta``; by default the rate is 1.
    gain_rate: float | None
    #: ``"restart"`` (the default: continue with probability gamma, else reset), ``"unbroken"`` (a single
    #: trajectory, the default for average reward), :class:`Episodes`, a distribution ``[S]`` of independent
    #: states, bare or in :class:`IID`, or the bug ``"bootstrap-after-restart"``.
    sampling: Sampling
    #: The size of a buffer. Each step stores one transition and learns from one drawn uniformly.
    replay: int | None
    #: Probabilities ``[S, A]`` of the behaviour policy, which then chooses the actions.
    behaviour: ArrayLike | None
    #: With ``behaviour`` or ``replay``, and no ``rule``: ``"none"``, ``"ratios"`` or ``"emphatic"``.
    correction: Correction
    #: ``[S]``, or ``[runs, S]`` in a simulation. They multiply both updates; the interest, if emphatic.
    state_weights: ArrayLike | None
    #: lambda of the actor's eligibility trace, which makes its advantage estimate GAE.
    actor_trace: float
    #: lambda of the critic's, for TD(lambda).
    critic_trace: float


class RuleChoices(Choices, total=False):
    """The keywords of a method that may have a user-defined update rule."""

    #: ``rule(p, x, alpha, beta)``, in place of the built-in one.
    rule: Rule | None
    #: Further per-run state, by name: a number, a vector, or ``"w"`` or ``"theta"`` for zeros of that shape.
    memory: Mapping[str, ArrayLike] | None
    #: Numbers that the rule reads, by name. In a simulation, an array sweeps over its values.
    constants: Mapping[str, ArrayLike] | None
