"""One validated description of an actor-critic method, which the sampler and the theory both read."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from acbook.models import graphs
from acbook.models.choices import Compatible, Critic, Episodes, RuleChoices, Sarsa
from acbook.models.mdp import MDP
from acbook.models.policy import Softmax, require_model, validate_policy_table
from acbook.models.validation import (
    Array,
    NoAnswer,
    raise_on_invalid_entry,
    to_finite_array,
    to_float_array,
    validate_distribution,
    validate_integer,
    validate_number,
    validate_option,
)

MAX_REPLAY = 2**30


class Method:
    """A model, a class of policies, a critic and the keywords of ``simulate``, validated and normalised.

    It refuses undefined combinations. The sampler and the theory each refuse their unsupported ones.

    :param runs: lets ``critic`` and ``state_weights`` have a leading axis of this length.
    """

    #: ``"restart"``, ``"unbroken"``, ``"bootstrap-after-restart"``, ``"iid"`` or ``"episodes"``.
    sampling: str
    #: The model's initial-state distribution, or that of independent states.
    source: Array
    #: What the critic's features describe: ``"state"``, ``"sarsa"`` or ``"compatible"``.
    critic_kind: str
    #: ``[S, m]``, or ``[S, A, m]`` for SARSA, zero in terminal states. ``None`` if tabular or compatible.
    phi: Array | None
    #: The length of ``w``, without the gain.
    n_weights: int

    def __init__(
        self,
        mdp: MDP,
        policy: Softmax,
        critic: Critic = None,
        runs: int | None = None,
        /,
        **choices: Unpack[RuleChoices],
    ) -> None:
        require_model(mdp, policy)
        known = RuleChoices.__annotations__
        if unknown := sorted(choices.keys() - known):
            raise TypeError(f"{unknown[0]} is not one of the choices, which are: {', '.join(known)}.")
        given: dict[str, Any] = {name: value for name, value in choices.items() if value is not None}
        self.mdp, self.policy, self._runs = mdp, policy, runs

        objective = validate_option(
            "objective", given.get("objective", "discounted"), "discounted", "average"
        )
        self.average = objective == "average"
        if not self.average and given.keys() & {"gain", "gain_rate"}:
            raise ValueError("gain and gain_rate require objective='average'.")
        #: The discount in the TD error, which is 1 under average reward.
        self.gamma = 1.0 if self.average else mdp.discount()
        self.gain = to_finite_array("gain", given["gain"]) if "gain" in given else None
        self.gain_rate = validate_number("gain_rate", given.get("gain_rate", 1))
        self.actor_trace = validate_number("actor_trace", given.get("actor_trace", 0), 1)
        self.critic_trace = validate_number("critic_trace", given.get("critic_trace", 0), 1)
        self.replay = (
            validate_integer("replay", given["replay"], 1, MAX_REPLAY) if "replay" in given else None
        )
        self.rule, self.memory, self.constants = (given.get(name) for name in ("rule", "memory", "constants"))
        self.correction = given.get("correction")
        if self.correction is not None:
            validate_option("correction", self.correction, "none", "ratios", "emphatic")

        self.behaviour = self.state_weights = None
        if "behaviour" in given:
            table = self._validate_per_state("behaviour", given["behaviour"], mdp.R.shape)
            self.behaviour = validate_policy_table("behaviour", mdp, table)
        if "state_weights" in given:
            weights = self._validate_per_state(
                "state_weights", given["state_weights"], (mdp.n_states,), by_run=True
            )
            raise_on_invalid_entry("state_weights", weights, weights < 0, "a weight cannot be negative")
            self.state_weights = weights
        self._read_critic(critic)
        self._read_sampling(given.get("sampling", "unbroken" if self.average else "restart"))
        self._validate_combination()

    @property
    def is_off_policy(self) -> bool:
        return self.behaviour is not None or self.replay is not None

    @property
    def uses_importance_ratios(self) -> bool:
        """Whether the updates can depend on an importance-sampling ratio other than 1."""
        return self.is_off_policy and self.correction != "none"

    @property
    def fits_returns(self) -> bool:
        """Whether the built-in rule regresses a compatible critic on returns."""
        return self.rule is None and self.compatible is not None and self.compatible.target == "return"

    def validate_weights(self, w: ArrayLike) -> tuple[Array, Array | None]:
        """``w[..., m]`` and the gain ``[...]``, which is ``gain``, or last in ``w``, or not given."""
        w, m = np.atleast_1d(to_finite_array("w", w)), self.n_weights
        if self.critic_kind == "state" and self.phi is None:
            w = self.mdp.per_state("w", w, axis=-1)
        elif self.critic_kind == "sarsa" and self.phi is None and w.shape[-1] == m - self.mdp.n_actions:
            table = w.reshape(*w.shape[:-1], -1, self.mdp.n_actions)
            w = self.mdp.per_state("w", table, axis=-2).reshape(*w.shape[:-1], -1)
        if self.average and w.shape[-1] == m + 1:
            if self.gain is not None:
                raise ValueError("The gain is given twice: as gain, and as the last entry of w. Drop one.")
            return w[..., :m], w[..., m]
        if w.shape[-1] != m:
            hint = " Under average reward the gain may follow, as one more entry." if self.average else ""
            raise ValueError(f"w must have shape (..., {m}); got {w.shape}.{hint}")
        return w, self.gain

    def _validate_per_state(
        self, name: str, value: object, shape: tuple[int | None, ...], by_run: bool = False
    ) -> Array:
        """A finite array with a row for each state, and perhaps a leading axis of runs."""
        array = to_float_array(name, value)
        by_run = by_run and bool(self._runs) and array.ndim == len(shape) + 1
        array = self.mdp.per_state(name, array, axis=int(by_run))
        return to_finite_array(name, array, (self._runs, *shape) if by_run else shape)

    def _read_critic(self, critic: Critic) -> None:
        mdp = self.mdp
        self.compatible = critic if isinstance(critic, Compatible) else None
        if isinstance(critic, Compatible):
            validate_option("target", critic.target, "return", "td")
            self.critic_kind, self.phi, self.n_weights = "compatible", None, self.policy.n_params
            return
        if isinstance(critic, Sarsa):
            self.critic_kind, self.phi, self.n_weights = "sarsa", None, mdp.R.size
            if critic.features is not None:
                self.phi = self._validate_per_state("Sarsa's features", critic.features, (*mdp.R.shape, None))
                self.phi[mdp.is_terminal] = 0
        else:
            self.critic_kind, self.phi, self.n_weights = "state", None, mdp.n_states
            if critic is not None:
                self.phi = self._validate_per_state("critic", critic, (mdp.n_states, None), by_run=True)
                self.phi[..., mdp.is_terminal, :] = 0
        if self.phi is not None:
            self.n_weights = self.phi.shape[-1]
        if self.n_weights == 0:
            raise ValueError("critic must have at least one feature.")

    def _read_sampling(self, sampling: object) -> None:
        mdp = self.mdp
        self.initial_distribution = mdp.start
        self.episodes = sampling if isinstance(sampling, Episodes) else None
        if isinstance(sampling, Episodes):
            self.sampling = "episodes"
            if sampling.length is not None:
                validate_integer("length", sampling.length, 1)
        elif isinstance(sampling, str):
            names = "restart", "unbroken", "bootstrap-after-restart"
            self.sampling = validate_option(
                "sampling, if not a distribution, IID or Episodes,", sampling, *names
            )
        else:
            distribution = self._validate_per_state(
                "sampling", getattr(sampling, "law", sampling), (mdp.n_states,)
            )
            raise_on_invalid_entry(
                "sampling",
                distribution,
                mdp.is_terminal & (distribution > 0),
                "terminal states are never sampled",
            )
            self.sampling, self.initial_distribution = (
                "iid",
                validate_distribution("sampling", distribution, None),
            )

    def _validate_combination(self) -> None:
        traces, emphatic = self.actor_trace or self.critic_trace, self.correction == "emphatic"
        discounted_episodes = self.episodes is not None and self.episodes.discounted
        conflicts = {
            "memory and constants require a rule. Pass your own as rule=, or one from acbook.rules.": (
                self.rule is None and (self.memory or self.constants)
            ),
            "A rule applies its own ratios (x.rho) and traces: give no correction, actor_trace or "
            "critic_trace with it. Those of acbook.rules take their lambdas as constants.": (
                self.rule is not None and (self.correction or traces)
            ),
            "With behaviour or replay, name the correction: 'none', 'ratios' or 'emphatic'.": (
                self.rule is None and self.is_off_policy and self.correction is None
            ),
            "Traces and returns need a trajectory's time order, which independent states and replay "
            "do not have. Use sampling='restart' or 'unbroken', with no replay.": (
                (traces or self.fits_returns) and (self.replay or self.sampling == "iid")
            ),
            "Average reward has no gamma to restart or discount by: use sampling='unbroken' or IID.": (
                self.average and self.sampling not in ("unbroken", "iid")
            ),
            "Under average reward a return would grow without bound. Use Compatible('td'), natural or not, "
            "with a critic_trace near 1.": self.average and self.fits_returns,
            "Under average reward the follow-on trace would grow without bound. Use correction='ratios'.": (
                self.average and emphatic
            ),
            "Emphatic weights already discount, so Episodes(discounted=True) would discount twice.": (
                emphatic and discounted_episodes
            ),
            "A replayed transition has no time within its episode, so it has no weight gamma ** t. "
            "Use Episodes(discounted=False).": self.replay and discounted_episodes,
            "correction needs a state-value critic; Sarsa and Compatible learn on policy only, unless you "
            "give a rule.": self.rule is None
            and self.critic_kind != "state"
            and (self.is_off_policy or emphatic),
            "actor_trace sums TD errors of a state-value critic, which Sarsa and Compatible do not give.": (
                self.critic_kind != "state" and self.actor_trace
            ),
            "Compatible('return') needs complete returns: no Episodes, trace or state_weights.": (
                self.fits_returns and (self.episodes or self.critic_trace or self.state_weights is not None)
            ),
        }
        for reason, applies in conflicts.items():
            if applies:
                raise ValueError(reason)
        if self.gamma == 1 and not self.average:
            graphs.require_termination(self.mdp, self.initial_distribution > 0)
        if self.behaviour is not None and self.correction in ("ratios", "emphatic"):
            self.require_coverage()

    def require_coverage(self) -> None:
        """Refuse a behaviour that never takes some available action in a reachable state."""
        if self.behaviour is None or not (uncovered := self.mdp.available & (self.behaviour == 0)).any():
            return
        sources = (self.initial_distribution > 0) | (self.average & (self.mdp.start > 0))
        uncovered &= graphs.find_reachable_states(self.mdp, sources)[:, None]
        requirement = "importance sampling needs a positive probability for every available action"
        raise_on_invalid_entry("behaviour", self.behaviour, uncovered, requirement, NoAnswer)


def validate_box(box: object, n_params: int) -> tuple[Array, Array]:
    """The lower and upper bounds ``[K]`` of ``box=(low, high)``, which may be infinite."""
    bounds = [to_float_array("box", bound) for bound in box] if np.iterable(box) else []
    if len(bounds) != 2 or any(bound.shape not in ((), (n_params,)) for bound in bounds):
        raise ValueError(f"box must be (low, high), each a number or {n_params} numbers; got {box!r:.80}.")
    low, high = (np.full(n_params, bound) for bound in bounds)
    raise_on_invalid_entry("box's low", low, ~(low <= high), "it must not exceed high")
    return low, high
