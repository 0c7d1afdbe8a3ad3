"""Translate a ``Method`` to the static description of its update, and the arrays that the update reads."""

import keyword
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from acbook import rules
from acbook._compiler.ir.program import NamedArrays
from acbook._compiler.tracing.loops import ArrayRef
from acbook.models.method import Method
from acbook.models.rule_protocols import Rule
from acbook.models.validation import Array, raise_on_invalid_entry, to_finite_array, to_float_array

Declarations = dict[str, ArrayLike]


class Variable(NamedTuple):
    """An attribute of ``p`` that a rule may change. ``length`` is ``None`` for a scalar."""

    name: str
    length: int | None

    @property
    def size(self) -> int:
        return self.length or 1


class KernelSpec(NamedTuple):
    """Everything about a method on which the trace of its update depends."""

    n_states: int
    n_actions: int
    #: ``"state"``, ``"sarsa"`` or ``"compatible"``.
    critic_kind: str
    is_average_reward: bool
    #: Whether ``x.rho`` can differ from 1.
    uses_ratios: bool
    #: theta, w, and then the memory.
    variables: tuple[Variable, ...]
    constant_names: tuple[str, ...]
    #: ``[S, A, K]``; ``None`` for a tabular policy.
    policy_features: ArrayRef | None
    #: ``[S, A]``, with -inf for an unavailable action.
    logit_offsets: ArrayRef | None
    #: ``[S, m]`` or ``[S, A, m]``; ``None`` for a tabular or compatible critic.
    critic_features: ArrayRef | None
    state_weights: ArrayRef | None
    #: ``None`` selects a built-in rule, by the fields above and the three below.
    rule: Rule | None
    is_emphatic: bool
    fits_returns: bool
    is_natural: bool

    @property
    def n_params(self) -> int:
        return self.variables[0].size

    @property
    def n_weights(self) -> int:
        return self.variables[1].size


def get_array_name(name: str) -> str:
    """Return the name of the program's array that holds ``p.<name>``."""
    return f"p.{name}"


def _merge_declarations(argument: str, given: object, defaults: Declarations) -> Declarations:
    if given is None:
        return dict(defaults)
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict of {{name: value}}; got {given!r:.80}.")
    for name in given:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name[0] == "_":
            raise ValueError(f"{argument} has the key {name!r}, but a rule must be able to write p.{name}.")
        if name in ("theta", "w"):
            raise ValueError(f"{name} is given as the argument {name}, not in {argument}.")
    return {**defaults, **given}


def _declare_built_in(method: Method) -> tuple[Declarations, Declarations]:
    """Return the memory and the constants that the method's keywords require."""
    candidates = {
        "z_theta": (method.actor_trace, "theta"),
        "z_w": (method.critic_trace, "w"),
        "scores": (method.fits_returns, "theta"),
    }
    memory: Declarations = {name: value for name, (is_used, value) in candidates.items() if is_used}
    if method.correction == "emphatic":
        memory["follow_on"] = 0
    lambdas = {"actor_trace": method.actor_trace, "critic_trace": method.critic_trace}
    return memory, {name: value for name, value in lambdas.items() if value}


def _declare_for_rule(method: Method, rule: Rule) -> tuple[Declarations, Declarations]:
    """Return the method's memory and constants, over the defaults of a rule from ``acbook.rules``."""
    if not callable(rule):
        raise TypeError(f"rule must be a function rule(p, x, alpha, beta); got {rule!r:.80}.")
    if method.compatible and method.compatible.natural:
        raise ValueError("With a rule, Compatible() only selects the features. Step along w in the rule.")
    is_built_in = getattr(rule, "__module__", None) == rules.__name__
    defaults = vars(rule) if is_built_in else {}
    label = f"rules.{getattr(rule, '__name__', '')}"
    if defaults.get("critic") not in (None, method.critic_kind):
        raise ValueError(f"{label} needs critic={defaults['critic'].capitalize()}().")
    if is_built_in and method.average and rule is not rules.differential:
        raise ValueError(
            f"{label} estimates no gain, so under objective='average' its critic would drift. Write a rule "
            "that calls rules.learn_gain(p, x, beta) and then this one."
        )
    declarations = []
    for argument, given in (("memory", method.memory), ("constants", method.constants)):
        known = defaults.get(argument, {})
        declarations.append(_merge_declarations(argument, given, known))
        if is_built_in and (unknown := declarations[-1].keys() - known.keys() - {"gain", "gain_rate"}):
            raise ValueError(
                f"{min(unknown)} is not among the {argument} of {label}: {', '.join(known) or 'none'}. In "
                f"resume, {argument}=None drops the previous rule's."
            )
    return declarations[0], declarations[1]


def _validate_memory(name: str, value: ArrayLike, method: Method, runs: int | None) -> Array:
    """Return an initial value as floats. It may be infinite, as that of a running minimum is."""
    lengths = {"theta": method.policy.n_params, "w": method.n_weights}
    if isinstance(value, str) and value in lengths:
        return np.zeros(lengths[value])
    label = f"memory[{name!r}]"
    array = to_float_array(label, value)
    raise_on_invalid_entry(label, array, np.isnan(array), "it must be a number")
    if not array.size or (array.ndim > 1 and array.shape[-2] != runs):
        per_run = f", or have shape ({runs}, n) for a vector in each run" if runs else ""
        raise ValueError(
            f"{label} must be a number or a vector{per_run}; got shape {array.shape}. Flatten a table with "
            f"ravel(), and index it as p.{name}[x.state * A + x.action]."
        )
    return array


class RuleInputs:
    """A method's ``spec``, the ``arrays`` that the spec refers to, and its ``memory`` and ``constants``.

    An entry of ``arrays`` is flat, or ``[run, :]`` if it differs by run. Under average reward the gain is
    first in ``memory``.

    :param runs: allows an initial memory of shape ``[..., runs, n]``, which is a vector in each run.
    """

    def __init__(self, method: Method, runs: int | None = None) -> None:
        mdp, policy, rule, phi = method.mdp, method.policy, method.rule, method.phi
        memory, constants = _declare_built_in(method) if rule is None else _declare_for_rule(method, rule)
        if method.average:
            if "gain" in memory and method.gain is not None:
                raise ValueError("The gain is given twice: as gain, and in memory. Drop one.")
            memory, constants = {"gain": 0, **memory}, {"gain_rate": method.gain_rate, **constants}
        if duplicates := memory.keys() & constants.keys():
            raise ValueError(f"{min(duplicates)} is in both memory and constants; it can be in only one.")
        self.method = method
        self.constants = {name: to_finite_array(f"constants[{name!r}]", x) for name, x in constants.items()}
        self.memory = {name: _validate_memory(name, x, method, runs) for name, x in memory.items()}
        self.arrays: NamedArrays = {}

        offsets = None
        if policy.offset is not None or not mdp.available.all():
            offsets = np.where(mdp.available, 0 if policy.offset is None else policy.offset, -np.inf)
        self.spec = KernelSpec(
            n_states=mdp.n_states,
            n_actions=mdp.n_actions,
            critic_kind=method.critic_kind,
            is_average_reward=method.average,
            uses_ratios=method.uses_importance_ratios,
            variables=(
                Variable("theta", policy.n_params),
                Variable("w", method.n_weights),
                *(Variable(name, x.shape[-1] if x.ndim else None) for name, x in self.memory.items()),
            ),
            constant_names=tuple(self.constants),
            policy_features=self._add_array("policy_features", policy.features, 3),
            logit_offsets=self._add_array("logit_offsets", offsets, 2),
            critic_features=self._add_array(
                "critic_features", phi, 2 if method.critic_kind == "state" else 3
            ),
            state_weights=self._add_array("state_weights", method.state_weights, 1),
            rule=rule,
            is_emphatic=method.correction == "emphatic",
            fits_returns=method.fits_returns,
            is_natural=bool(method.compatible and method.compatible.natural),
        )

    def _add_array(self, name: str, array: Array | None, ndim: int) -> ArrayRef | None:
        """Flatten the last ``ndim`` axes. An axis before them indexes the runs."""
        if array is None:
            return None
        self.arrays[name] = np.ascontiguousarray(array).reshape(*array.shape[:-ndim], -1)
        return ArrayRef(name)
