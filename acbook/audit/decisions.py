"""Decide, from the estimates of one training run, which of a probe's codes are present or absent."""

from typing import NamedTuple

from acbook.audit.hypotheses import Estimates, fit_hypotheses, iterate_targets
from acbook.audit.probes import Probe

#: A critic has converged to a hypothesis if no TD error exceeds this. The probes' values reach 3.
TOLERANCE = 0.1
#: A signal must exceed the noise by this factor.
MARGIN = 3
#: The smallest bias that is attributed to the GAE mask, however small the noise.
MIN_MASK_BIAS = 0.01
#: A policy prefers an action whose probability is at least this.
MIN_PREFERENCE = 0.75


class Decision(NamedTuple):
    #: The codes that are present.
    codes: frozenset[str] = frozenset()
    #: Whether every other code of the probe is absent.
    is_complete: bool = False
    #: The residual of the best hypothesis, on a critic probe.
    residual: float = 0.0
    #: The measurement that the decision rests on, as a sentence.
    evidence: str = ""


def decide_critic(probe: Probe, values: Estimates, gae_lambda: float | None) -> Decision:
    """A fault is present if every plausible hypothesis has it, and absent if none has."""
    fits = fit_hypotheses(probe, values, probe.fitted)
    residual, hypothesis, discount = fits[0]
    evidence = f"The best hypothesis leaves a TD error of {residual:.3f}, and the tolerance is {TOLERANCE}."
    has_converged = residual <= TOLERANCE
    plausible_fits = [fit for fit in fits if fit.residual <= max(TOLERANCE, MARGIN * residual)]
    if probe.name == "gae_mask":
        # Only an advantage that crosses the episode boundary separates the TD errors of a and b.
        targets = iterate_targets(probe, hypothesis, values)
        errors = {s: values[s] - reward - discount * bootstrap for s, reward, bootstrap in targets}
        bias = (errors["a"] - errors["b"]) / 2
        # A missing mask gives a bias of about lambda * (1 - 1 / batch length), so at least lambda / 2.
        max_bias = min(TOLERANCE, gae_lambda / 4) if gae_lambda else TOLERANCE
        evidence += (
            f" The next episode biases the values by {bias:z.3f}, and the tolerance is {max_bias:.2g}."
        )
        is_significant = bias > max(MARGIN * residual, min(MIN_MASK_BIAS, max_bias))
        # Bootstrapping at a termination also biases a and b, through the fluctuating value that it reads.
        is_confounded = all(fit.has_fault("bootstrap_at_termination") for fit in plausible_fits)
        if residual <= 2 * TOLERANCE and is_significant and not is_confounded:
            return Decision(frozenset(probe.codes), True, residual, evidence)
        return Decision(frozenset(), has_converged and abs(bias) <= max_bias, residual, evidence)
    if not has_converged:
        return Decision(residual=residual, evidence=evidence)
    if probe.name == "autoreset":
        # A correct agent never trains on the final observations, so only the fault predicts their values.
        fits = fit_hypotheses(probe, values, [*probe.fitted, *probe.quoted])
        error = next(fit.residual for fit in fits if fit.has_fault("autoreset_step"))
        evidence = f"Training on autoreset steps predicts the values with an error of {error:.3f}."
        if error <= TOLERANCE:
            return Decision(frozenset(probe.codes), True, residual, evidence)
        return Decision(frozenset(), error > MARGIN * TOLERANCE, residual, evidence)
    possible = {code for code in probe.codes if any(fit.has_fault(code) for fit in plausible_fits)}
    present = frozenset(code for code in possible if all(fit.has_fault(code) for fit in plausible_fits))
    if "wrong_discount" in present:
        evidence = f"The values fit a discount of {discount:g}."
    if possible != present:
        evidence += f" The values fit both with and without {' or '.join(sorted(possible - present))}."
    return Decision(present, possible == present, residual, evidence)


def decide_actor(probe: Probe, probabilities: Estimates) -> Decision:
    """``probabilities`` holds, for each observation, that of the action with the larger discounted return."""
    low, high = min(probabilities.values()), max(probabilities.values())
    is_present, is_absent = high <= 1 - MIN_PREFERENCE, low >= MIN_PREFERENCE
    if probe.name == "reward_scale":  # a gradient of 1e-6 moves the policy only if it is rescaled
        is_present, is_absent = low >= 1 - TOLERANCE, max(0.5 - low, high - 0.5) <= TOLERANCE
    evidence = f"The probability of the better action ranges from {low:.2f} to {high:.2f}."
    return Decision(frozenset(probe.codes if is_present else ()), is_present or is_absent, evidence=evidence)
