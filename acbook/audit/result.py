"""The result of one probe."""

from dataclasses import dataclass

from acbook.audit.probes import PROBES


@dataclass
class ProbeResult:
    """What one probe measured."""

    name: str
    #: The faults, or the choice, that it found.
    codes: list[str]
    #: Whether it ruled out its other codes.
    is_complete: bool
    #: The correct values by observation, or on an actor's probe the probabilities of the better action.
    expected: dict[str, float]
    #: The same, as the agent learned them in the first training run.
    observed: dict[str, float]
    #: On a critic's probe, the largest TD error under the hypothesis that fits best.
    residual: float
    #: The measurement that the decision rests on.
    evidence: str

    def format_comparison(self) -> str:
        """The expected and the observed numbers that show the fault, as text."""
        probe = PROBES[self.name]
        symbol = "V({})" if probe.kind == "critic" else "π(better action | {})"
        names = probe.quoted
        if "unexplained_deviation" in self.codes:
            names = (max(self.expected, key=lambda name: abs(self.observed[name] - self.expected[name])),)
        expected = {name: f"{value:g}" for name, value in self.expected.items()}
        return "; ".join(
            f"{symbol.format(name)}: expected {expected.get(name, 'no training')}, "
            f"observed {self.observed[name]:z.2f}"
            for name in names
        )
