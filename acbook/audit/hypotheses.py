"""The Bellman equations of the correct algorithm and of every combination of known faults.

If each observation has one TD target, all TD errors vanish at the fixed point. So does every advantage, and
the fixed point depends neither on lambda nor on the batch length.
"""

from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from acbook.audit.probes import GAMMA, Probe
from acbook.models.validation import Array

type Estimates = dict[str, float]
type Source = Literal["zero", "final", "reset"]

#: The correct discount, then the wrong ones from 0.1 to 1 that differ from it by at least 0.1.
DISCOUNTS = np.r_[GAMMA, np.arange(10, 41) / 100, np.arange(60, 101) / 100]


class Hypothesis(NamedTuple):
    """How an implementation builds its TD targets. The defaults are correct."""

    #: The value that it bootstraps from at a termination.
    termination: Source = "zero"
    #: The same at a truncation.
    truncation: Source = "final"
    #: Step ``t`` receives the reward of step ``t + reward_shift``.
    reward_shift: int = 0
    #: Whether step ``t`` is masked by the done flag of step ``t - 1``.
    has_late_mask: bool = False
    #: Whether it trains on the step from a final observation to the next initial observation.
    has_autoreset_step: bool = False


class Fit(NamedTuple):
    #: The largest absolute TD error over the fitted observations.
    residual: float
    hypothesis: Hypothesis
    discount: float

    def has_fault(self, code: str) -> bool:
        return {
            "wrong_discount": self.discount != GAMMA,
            "bootstrap_at_termination": self.hypothesis.termination != "zero",
            "truncation_as_termination": self.hypothesis.truncation == "zero",
            "bootstrap_from_reset": self.hypothesis.truncation == "reset",
            "reward_offset": self.hypothesis.reward_shift != 0,
            "gae_mask": self.hypothesis.has_late_mask,
            "autoreset_step": self.hypothesis.has_autoreset_step,
        }[code]


_SOURCES: tuple[Source, ...] = "zero", "final", "reset"
# With autoreset steps, the observation after a done is the final one. So "reset" is "final" there, and a late
# mask only masks the autoreset step: those combinations would duplicate others.
HYPOTHESES = [Hypothesis(*row) for row in product(_SOURCES, _SOURCES, (0, -1, 1), (False, True), [False])] + [
    Hypothesis(*row) for row in product(_SOURCES[:2], _SOURCES[:2], (0, -1, 1), [False], [True])
]


def iterate_targets(
    probe: Probe, hypothesis: Hypothesis, values: Estimates
) -> Iterator[tuple[str, float, float]]:
    """Yield the observation, the reward and the bootstrap value of each sample in one cycle."""
    samples = []
    for episode in probe.episodes:
        samples += [
            (step.observation, step.reward, episode, step is episode.steps[-1]) for step in episode.steps
        ]
        if hypothesis.has_autoreset_step:
            samples.append((episode.final_observation, 0.0, episode, False))
    for index, (observation, _, episode, is_done) in enumerate(samples):
        next_value = values[samples[(index + 1) % len(samples)][0]]
        final_value = values[episode.final_observation]
        sources = {"zero": 0.0, "final": final_value, "reset": next_value}
        source = hypothesis.truncation if episode.is_truncated else hypothesis.termination
        is_masked = samples[index - 1][3] if hypothesis.has_late_mask else is_done
        bootstrap_value = (0.0 if is_masked else next_value) + (sources[source] if is_done else 0.0)
        yield observation, samples[(index + hypothesis.reward_shift) % len(samples)][1], bootstrap_value


def fit_hypotheses(probe: Probe, values: Estimates, observations: list[str]) -> list[Fit]:
    """Fit each hypothesis with the correct and with the best wrong discount, and sort by residual."""
    fits = []
    for hypothesis in HYPOTHESES:
        targets = iterate_targets(probe, hypothesis, values)
        terms = np.array([(r - values[s], bootstrap) for s, r, bootstrap in targets if s in observations])
        residuals: Array = abs(terms[:, :1] + terms[:, 1:] * DISCOUNTS).max(axis=0)
        for index in 0, 1 + residuals[1:].argmin():
            fits.append(Fit(float(residuals[index]), hypothesis, float(DISCOUNTS[index])))
    return sorted(fits, key=lambda fit: fit.residual)


def compute_correct_values(probe: Probe) -> Estimates:
    """Return the values of the observations that have a single successor, by value iteration."""
    values = dict.fromkeys(probe.observations, 0.0)
    for _ in probe.observations:  # the probes are acyclic, so this many backups are exact
        values |= {
            s: r + GAMMA * bootstrap for s, r, bootstrap in iterate_targets(probe, Hypothesis(), values)
        }
    return {name: values[name] for name in probe.visited if name in (*probe.fitted, *probe.quoted)}
