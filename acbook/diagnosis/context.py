"""The validated arguments of ``diagnose``, and the intermediate results that its analyses share."""

from functools import cached_property
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from acbook import limits
from acbook.exact.evaluation import Evaluation, evaluate_table
from acbook.exact.optimisation import Optimum, optimal
from acbook.models import MDP, Softmax
from acbook.models.choices import Choices, Compatible, Objective, Sarsa
from acbook.models.graphs import find_reachable_states
from acbook.models.method import Method
from acbook.models.policy import require_model
from acbook.models.validation import Array, Mask, NoAnswer
from acbook.theory.td_solver import TDSolver, build_td_solver


class DiagnosisContext:
    def __init__(
        self,
        mdp: MDP,
        policy: Softmax,
        theta: ArrayLike,
        critic: ArrayLike | None,
        behaviour: ArrayLike | None,
        objective: Objective | None,
    ) -> None:
        require_model(mdp, policy)
        if isinstance(critic, Sarsa | Compatible):
            raise TypeError(
                f"critic must be state features phi[S, m] or None; got {type(critic).__name__}. For the "
                "expected updates and equilibria with that critic, use MeanField(mdp, policy, critic)."
            )
        self.mdp, self.policy, self.theta = mdp, policy, policy.parameters(mdp, theta)
        # objective="average" skips the termination check, which must fail only the lines that depend on it.
        method = Method(mdp, policy, critic, behaviour=behaviour, correction="none", objective="average")
        self.phi, self.behaviour = method.phi, method.behaviour
        self.objective: Objective = objective or ("average" if mdp.gamma is None else "discounted")
        self.is_average = self.objective == "average"
        self.objective_name = "the gain" if self.is_average else "J"
        self.reachable: Mask = find_reachable_states(mdp, mdp.start > 0)

    def format_heading(self) -> str:
        objective = "average reward" if self.is_average else f"γ = {self.mdp.gamma}"
        actor = "tabular" if self.policy.features is None else f"linear, K = {self.policy.n_params:,}"
        critic = "tabular" if self.phi is None else f"linear, m = {self.phi.shape[1]:,}"
        S, A = self.mdp.R.shape
        return f"States: {S:,}; actions: {A}; {objective}; actor: {actor}; critic: {critic}"

    def build_solver(self, critic: Array | None, **choices: Unpack[Choices]) -> TDSolver:
        choices["objective"] = self.objective
        return build_td_solver(self.mdp, self.policy, self.theta, critic, False, **choices)

    @cached_property
    def tabular(self) -> TDSolver:
        """On-policy with a tabular critic, for which the expected update is the normalised gradient."""
        return self.build_solver(None)

    @cached_property
    def on_policy(self) -> TDSolver:
        return self.tabular if self.phi is None else self.build_solver(self.phi)

    @cached_property
    def off_policy(self) -> TDSolver:
        if self.behaviour is None:
            raise NoAnswer("No behaviour policy was given.")
        return self.build_solver(self.phi, behaviour=self.behaviour, correction="ratios")

    def compute_objective(self, solver: TDSolver) -> float:
        """J, or the gain, at the solver's theta."""
        return float(np.squeeze(solver.true_values[1]) if self.is_average else solver.v @ self.mdp.start)

    @cached_property
    def reachable_mdp(self) -> MDP:
        """The model with unreachable states made terminal, so that they affect no result."""
        mdp, terminal = self.mdp, self.mdp.is_terminal | ~self.reachable
        if np.array_equal(terminal, mdp.is_terminal):
            return mdp
        R = np.where(terminal[:, None], 0, mdp.R)
        return MDP(mdp.transitions, R, mdp.gamma, mdp.start, terminal, mdp.state_names, mdp.action_names)

    @cached_property
    def optimum(self) -> Optimum:
        if self.is_average:
            raise NoAnswer("This quantity is defined only for the discounted objective.")
        return optimal(self.reachable_mdp)

    @cached_property
    def optimal_evaluation(self) -> Evaluation:
        return evaluate_table(self.reachable_mdp, self.optimum.policy)

    @cached_property
    def reward_range(self) -> float:
        """The range of the reachable mean rewards. Under discounting, a terminal state counts as 0."""
        states = self.reachable & ~(self.mdp.is_terminal & self.is_average)
        return float(np.ptp(self.mdp.R[self.mdp.available & states[:, None]]))

    def get_evaluation_budget(self, task: str, required_count: int) -> int:
        """The number of mean-field evaluations allowed. Raise ``NoAnswer`` if below ``required_count``."""
        feature_count = sum(x.shape[-1] for x in (self.policy.features, self.phi) if x is not None)
        size = len(self.mdp.outcomes.next) + self.mdp.R.size * feature_count // 10
        budget = min(limits.MAX_DIAGNOSIS_EVALUATIONS, limits.MAX_DIAGNOSIS_OPERATIONS // size)
        if budget < required_count:
            raise NoAnswer(
                f"{task} would need {required_count:,} evaluations of a mean field of size {size:,}; the "
                f"limit is {budget:,} (acbook.limits.MAX_DIAGNOSIS_EVALUATIONS and MAX_DIAGNOSIS_OPERATIONS)."
            )
        return budget
