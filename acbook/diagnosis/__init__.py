"""Apply the book's results to one MDP, policy and critic."""

from numpy.typing import ArrayLike

from acbook.diagnosis.analyses import ANALYSES
from acbook.diagnosis.context import DiagnosisContext
from acbook.diagnosis.reduced_ode import Destination
from acbook.diagnosis.report import Line, Report
from acbook.models import MDP, Softmax
from acbook.models.choices import Objective
from acbook.models.validation import NoAnswer

__all__ = ["Destination", "Line", "Report", "diagnose"]


def diagnose(
    mdp: MDP,
    policy: Softmax,
    theta: ArrayLike,
    critic: ArrayLike | None = None,
    behaviour: ArrayLike | None = None,
    *,
    objective: Objective | None = None,
) -> Report:
    """Analyse one-step actor-critic at ``theta[K]``, without sampling.

    Invalid input raises. A quantity that is undefined or exceeds a size limit is ``None``, with a reason.

    :param critic: features ``phi[S, m]`` of a linear TD(0) critic; ``None`` is tabular.
    :param behaviour: probabilities ``[S, A]``, corrected by importance sampling in the two off-policy lines.
        Every other line is on-policy.
    :param objective: ``"discounted"`` or ``"average"``; by default the second only if there is no gamma.
    """
    context = DiagnosisContext(mdp, policy, theta, critic, behaviour, objective)
    report = Report(context.format_heading(), context.is_average)
    for title, chapters, field_names, analyse in ANALYSES:
        try:
            text = analyse(context, report)
        except NoAnswer as reason:
            text = f"No answer. {reason}"
            earlier_titles = [line.title for line in report.lines if line.text == text]
            text = f'No answer, as for "{earlier_titles[0]}".' if earlier_titles else text
            report.reasons |= {name: str(reason) for name in field_names if getattr(report, name) is None}
        report.lines.append(Line(title, text, chapters[context.is_average]))
    return report
