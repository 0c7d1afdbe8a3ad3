"""Train the user's agent on a probe, and repeat the training where a decision needs confirmation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from acbook.audit.decisions import MARGIN, TOLERANCE, Decision, decide_actor, decide_critic
from acbook.audit.hypotheses import Estimates, compute_correct_values
from acbook.audit.probes import GAMMA, PROBES, Probe
from acbook.audit.result import ProbeResult
from acbook.models.validation import to_float_array

if TYPE_CHECKING:
    from acbook.audit.environment import Observation, ProbeEnv

type Predict = Callable[[Observation], tuple[ArrayLike, ArrayLike]]
type Train = Callable[[Callable[[], ProbeEnv], float], Predict]


def _read_prediction(prediction: object) -> tuple[float, float, float]:
    """Return the two action probabilities and the value, which are not finite if training diverged."""
    if not (isinstance(prediction, tuple | list) and len(prediction) == 2):
        raise TypeError(f"predict must return (probabilities, value); got {prediction!r:.80}.")
    probabilities = to_float_array("probabilities", prediction[0]).ravel()
    value = to_float_array("value", prediction[1]).ravel()
    if (probabilities.size, value.size) != (2, 1):
        raise ValueError(f"predict must return 2 probabilities and 1 value; got {prediction!r:.80}.")
    if probabilities.min() < 0 or abs(probabilities.sum() - 1) > 0.01:
        raise ValueError(f"predict must return probabilities that sum to 1, not logits; got {probabilities}.")
    return probabilities[0], probabilities[1], value[0]


@dataclass
class Auditor:
    train: Train
    gae_lambda: float | None
    #: The number of environment steps in the latest call of ``train``.
    step_count: int = 0

    def train_agent(self, probe: Probe, sign: int = 1, is_stationary: bool = False) -> Estimates:
        """Return the values times ``sign``, or on an actor's probe the better action's probabilities.

        A critic probe negates its rewards for the first third of training. Otherwise a single backup from
        zero would equal the fixed point of a fault: the discount gamma * lambda, with no bootstrapping.
        """
        from acbook.audit.environment import TrainingRun

        run = TrainingRun(probe, sign)
        if probe.kind == "critic" and not is_stationary:
            if not self.step_count:
                self.train_agent(PROBES["policy_gradient"])  # measures step_count
            run.negated_step_count = self.step_count // 3
        try:
            predict = self.train(run.make_env, GAMMA)
            if not callable(predict):
                raise TypeError(f"train must return a function predict(observation); got {predict!r:.80}.")
            one_hots = zip(probe.observations, np.eye(len(probe.observations), dtype=np.float32), strict=True)
            predictions = {name: _read_prediction(predict(one_hot)) for name, one_hot in one_hots}
        except Exception as error:
            error.add_note(f"Raised while auditing the agent on the probe {probe.name!r}.")
            raise
        if not run.step_count:
            raise ValueError(
                f"train took no step on the probe {probe.name!r} in this process. It must train a new agent "
                "on make_env() in each call, with SyncVectorEnv or DummyVecEnv instead of subprocesses."
            )
        self.step_count = run.step_count
        if probe.kind == "critic":
            return {name: sign * float(value) for name, (_, _, value) in predictions.items()}
        first_steps = [episode.steps[0] for episode in probe.episodes]
        return {name: float(predictions[name][sign * bonus < 0]) for name, _, bonus in first_steps}

    def decide_probe(self, probe: Probe, estimates: Estimates) -> Decision:
        if not np.isfinite(list(estimates.values())).all():
            return Decision(evidence="Training diverged: the agent returned NaN or infinity.")
        if probe.kind == "critic":
            return decide_critic(probe, estimates, self.gae_lambda)
        return decide_actor(probe, estimates)

    def run_probe(self, probe: Probe) -> ProbeResult:
        """Run ``probe``. A fault, and any decision about the actor, must recur in a second training run.

        That run has stationary rewards of the opposite sign, so its transient differs even with a fixed seed.
        """
        observed = self.train_agent(probe)
        codes, is_complete, residual, evidence = self.decide_probe(probe, observed)
        if codes or (is_complete and probe.kind != "critic"):
            mirrored = self.decide_probe(probe, self.train_agent(probe, sign=-1, is_stationary=True))
            if (mirrored.codes, mirrored.is_complete) != (codes, is_complete):
                codes, is_complete = codes & mirrored.codes, False
                evidence = f"Two training runs disagree. First: {evidence} Second: {mirrored.evidence}"
        expected = compute_correct_values(probe) if probe.kind == "critic" else dict.fromkeys(observed, 1.0)
        ordered_codes = [code for code in probe.codes if code in codes]
        return ProbeResult(probe.name, ordered_codes, is_complete, expected, observed, residual, evidence)

    def has_unexplained_deviation(self, result: ProbeResult) -> bool:
        """Whether the critic has converged to values that fit no hypothesis.

        It has converged if its values depend on the current rewards, and not on the earlier ones.
        """
        if result.residual <= MARGIN * TOLERANCE:
            return False
        probe = PROBES[result.name]
        stationary = self.train_agent(probe, is_stationary=True)
        if not all(abs(stationary[name] - result.observed[name]) <= TOLERANCE for name in probe.fitted):
            return False
        mirrored = self.train_agent(probe, sign=-1, is_stationary=True)
        return any(abs(stationary[name] + mirrored[name]) > 2 * MARGIN * TOLERANCE for name in probe.fitted)
