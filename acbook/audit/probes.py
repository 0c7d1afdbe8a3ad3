"""The probes. Each repeats a fixed cycle of episodes, so that a correct critic's TD errors vanish."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

GAMMA = 0.5


class Step(NamedTuple):
    """Action 0 pays ``reward + action_bonus``, and action 1 pays ``reward - action_bonus``."""

    observation: str
    reward: float = 0.0
    action_bonus: float = 0.0


class Episode(NamedTuple):
    steps: tuple[Step, ...]
    final_observation: str
    is_truncated: bool = False


@dataclass(frozen=True)
class Probe:
    name: str
    kind: Literal["critic", "actor", "choice"]
    #: The faults, or the choice, that this probe decides.
    codes: tuple[str, ...]
    episodes: tuple[Episode, ...]
    #: The observations that the report quotes.
    quoted: tuple[str, ...]
    #: The observations whose TD errors need not vanish, and which the fit therefore omits.
    unfitted: tuple[str, ...] = ()

    @cached_property
    def visited(self) -> list[str]:
        """The observations at which the agent acts."""
        return list(dict.fromkeys(step.observation for episode in self.episodes for step in episode.steps))

    @cached_property
    def observations(self) -> list[str]:
        """All observations, in the order of their one-hot indices."""
        return list(dict.fromkeys(self.visited + [episode.final_observation for episode in self.episodes]))

    @cached_property
    def fitted(self) -> list[str]:
        return [observation for observation in self.visited if observation not in self.unfitted]


def _build_episode(*steps: Step) -> Episode:
    return Episode(steps, f"after {steps[-1].observation}")


# Every critic probe contains this episode. It identifies the discount and the alignment of the rewards, and
# needs at least as many TD(0) backups as any observation under test.
_CONTROL = _build_episode(Step("c1", 2), Step("c2", -2), Step("c3", 2), Step("c4", 2))


def _build_boundary_probe(name: str, codes: tuple[str, ...], is_truncated: bool) -> Probe:
    """Build a probe where ``x`` ends in the observation ``y``, and the next episode starts at ``z``.

    The step from ``y`` to ``z`` also occurs within an episode, so an autoreset step changes no value.
    """
    z, spacer = Step("z", 3), _build_episode(Step("spacer", 2))
    boundary = Episode((Step("x"),), "y", is_truncated)
    episodes = boundary, _build_episode(z), spacer, _build_episode(Step("y"), z), spacer, _CONTROL
    return Probe(name, "critic", codes, episodes, ("x",), unfitted=("spacer",))


def _build_mask_probe() -> Probe:
    """Build a probe where ``hidden`` pays 2 in the episode after ``a``, and -2 in the episode after ``b``.

    The cycle has 11 steps, or 17 with autoreset steps. Both are prime, so no batch length above 1 always
    ends a batch at both ``a`` and ``b``.
    """
    episodes = (
        Episode((Step("before a"), Step("a", 1)), "after a or b"),
        _build_episode(Step("hidden", 2)),
        _CONTROL,
        Episode((Step("before b"), Step("b", -1)), "after a or b"),
        _build_episode(Step("hidden", -2)),
        _build_episode(Step("d", -2)),
    )
    unfitted = "before a", "a", "before b", "b", "hidden"
    return Probe("gae_mask", "critic", ("gae_mask",), episodes, ("a", "b"), unfitted)


def _build_bandit_probe(name: str, kind: Literal["actor", "choice"], code: str, *bonuses: float) -> Probe:
    steps = [Step(f"s{index}", action_bonus=bonus) for index, bonus in enumerate(bonuses, 1)]
    episodes = tuple(_build_episode(step) for step in steps)
    return Probe(name, kind, (code,), episodes, tuple(step.observation for step in steps))


def _build_weighting_probe() -> Probe:
    """Build a probe whose bonus is 1 at t = 0 and -2 at t = 2, so that gamma^t decides the better action."""
    episodes = tuple(
        _build_episode(Step(name, action_bonus=sign), Step("spacer"), Step(name, action_bonus=-2 * sign))
        for name, sign in (("s1", 1), ("s2", -1))
    )
    return Probe("state_weighting", "choice", ("omits_gamma_t",), episodes, ("s1", "s2"))


_P, _Q = _build_episode(Step("p", 3)), _build_episode(Step("q", -3))
PROBES = {
    probe.name: probe
    for probe in (
        _build_bandit_probe("policy_gradient", "actor", "policy_gradient_sign", 1, -1, -1, 1),
        Probe(
            "returns", "critic", ("wrong_discount", "reward_offset", "gae_mask"), (_CONTROL, _Q), ("c2", "c3")
        ),
        _build_boundary_probe("termination", ("bootstrap_at_termination",), is_truncated=False),
        _build_boundary_probe(
            "truncation", ("truncation_as_termination", "bootstrap_from_reset"), is_truncated=True
        ),
        Probe("autoreset", "critic", ("autoreset_step",), (_CONTROL, _P, _Q), ("after c4", "after p")),
        _build_mask_probe(),
        _build_weighting_probe(),
        _build_bandit_probe("reward_scale", "choice", "advantage_normalisation", 1e-6),
    )
}
