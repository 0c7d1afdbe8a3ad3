"""Audit an actor-critic implementation from any library, by training it on probe environments."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from acbook.audit.auditor import Auditor, Train
from acbook.audit.probes import PROBES
from acbook.audit.report import AuditReport
from acbook.audit.result import ProbeResult
from acbook.models.validation import validate_number, validate_option
from acbook.sampled.progress import Progress

if TYPE_CHECKING:
    from acbook.audit.environment import ProbeEnv

__all__ = ["AuditReport", "ProbeResult", "audit_agent", "make_probe_env"]


def audit_agent(
    train: Train, *, gae_lambda: float | None = None, probes: str | Iterable[str] | None = None
) -> AuditReport:
    """Train an on-policy agent on small environments, and name the faults that explain what it learned.

    It needs Gymnasium. An agent that has not converged is reported as inconclusive.

    :param train: ``train(make_env, gamma)`` trains a new agent, and returns a function from one observation
        to ``(action probabilities, state value)``. ``make_env()`` returns a Gymnasium environment with
        one-hot ``Box`` observations and two actions. A correct agent is trained 11 times.
    :param gae_lambda: the agent's own λ. Below 0.4 it tightens the tolerance of the probe ``"gae_mask"``.
    :param probes: any of ``"policy_gradient"``, ``"returns"``, ``"termination"``, ``"truncation"``,
        ``"autoreset"``, ``"gae_mask"``, ``"state_weighting"`` and ``"reward_scale"``; by default all.
        The last two detect choices, and also run ``"policy_gradient"`` as their control.
    """
    if not callable(train):
        raise TypeError(f"train must be a function train(make_env, gamma); got {train!r:.80}.")
    auditor = Auditor(train, None if gae_lambda is None else validate_number("gae_lambda", gae_lambda, 1))
    requested = PROBES if probes is None else [probes] if isinstance(probes, str) else probes
    names = {validate_option("Each probe", name, *PROBES) for name in requested}
    if not names:
        raise ValueError(f"probes must name at least one of {', '.join(PROBES)}.")
    if any(PROBES[name].kind == "choice" for name in names):
        names.add("policy_gradient")
    report, progress = AuditReport({}), Progress("audit_agent")
    try:
        for index, probe in enumerate(probe for probe in PROBES.values() if probe.name in names):
            progress.show(index / len(names))
            # A fault or an undertrained actor also changes the policies that identify the choices.
            if probe.kind != "choice" or (not report.faults and "policy_gradient" not in report.inconclusive):
                report.results[probe.name] = auditor.run_probe(probe)
        for result in report.results.values():
            if not report.faults and auditor.has_unexplained_deviation(result):
                result.codes.append("unexplained_deviation")
    finally:
        progress.clear()
    return report


def make_probe_env(name: str) -> ProbeEnv:
    """Return the Gymnasium environment of the probe ``name``, with stationary rewards. Use ``gamma=0.5``.

    Its ``observation_names`` lists the observations by one-hot index.
    """
    from acbook.audit.environment import TrainingRun

    return TrainingRun(PROBES[validate_option("name", name, *PROBES)]).make_env()
