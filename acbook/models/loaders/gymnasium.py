"""Read the table ``P[s][a]`` that a Gymnasium environment publishes. Gymnasium is not imported."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from acbook.models.outcomes import OutcomeList
from acbook.models.validation import to_float_array

_START_ATTRIBUTES = ("initial_state_distrib", "isd")
_TRANSPARENT_WRAPPERS = (
    "TimeLimit OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics RecordVideo RenderCollection "
    "HumanRendering"
)


def read_gymnasium(env: Any, options: dict[str, Any]) -> tuple[OutcomeList, dict[str, Any]]:
    """The outcomes, and ``options`` completed from the environment's attributes."""
    table, start = env, None
    exported: dict[str, Any] = {}
    if not isinstance(env, Mapping | list | tuple | np.ndarray):
        env = _find_table_owner(env)
        table, start, exported = env.P, _find_start_distribution(env), getattr(env, "mdp_options", {})
        if start is None and options.get("start") is None:
            raise ValueError(f"env has no attribute {' or '.join(_START_ATTRIBUTES)}. Pass start=.")
    given = {name: value for name, value in options.items() if value is not None}
    state, action, probability, next_state, reward, terminated = _read_columns(table)
    S = _get_space_size(env, "observation_space", len(table))
    A = _get_space_size(env, "action_space", int(action.max()) + 1)
    invalid = ~np.isin(state, np.arange(S)) | ~np.isin(action, np.arange(A)) | ~np.isin(terminated, (0, 1))
    end_appended = not exported or "terminal" in given  # a table from as_env has its own terminal states
    leads_to_end = end_appended & (terminated == 1)
    invalid |= ~np.isin(next_state, np.arange(S)) & ~leads_to_end
    if invalid.any():
        k = np.argmax(invalid)
        raise ValueError(
            f"P[{state[k]:g}][{action[k]:g}] lists ({probability[k]:g}, {next_state[k]:g}, {reward[k]:g}, "
            f"{terminated[k]:g}), which is not (probability, next state, reward, terminated) in a table of "
            f"{S} states and {A} actions."
        )
    next_state = np.where(leads_to_end, S, next_state).astype(np.int64)
    outcome_list = OutcomeList(
        (S + end_appended, A), (state * A + action).astype(np.int64), next_state, probability, reward
    )
    return outcome_list, {"start": start, **exported, **given, "end_appended": end_appended}


def _has_own_attribute(layer: object, name: str) -> bool:
    """Whether this layer itself has the attribute. The older Gym forwards lookups to the inner layer."""
    return inspect.getattr_static(layer, name, None) is not None


def _get_inner_env(layer: Any) -> Any:
    inner = layer.env if _has_own_attribute(layer, "env") else getattr(layer, "unwrapped", layer)
    return None if inner is layer else inner


def _may_change_model(wrapper: object) -> bool:
    """Whether a class other than the known transparent wrappers defines ``step`` or ``reset``."""
    return any(
        {"step", "reset"} & set(vars(cls))
        and not (
            cls.__module__.startswith("gym")
            and cls.__name__ in ("Env", "Wrapper", *_TRANSPARENT_WRAPPERS.split())
        )
        for cls in type(wrapper).__mro__
    )


def _find_table_owner(env: Any) -> Any:
    """The outermost layer with a table of its own. No layer outside it may change the model."""
    layers = [env]
    while _get_inner_env(layers[-1]) is not None:
        layers.append(_get_inner_env(layers[-1]))
    tables = [layer.P if _has_own_attribute(layer, "P") else None for layer in layers]
    outermost = next((table for table in tables if table is not None), None)
    if outermost is None:
        raise ValueError(
            f"env ({type(layers[-1]).__name__}) publishes no transition table as env.unwrapped.P, "
            "as FrozenLake, CliffWalking and Taxi do, so it cannot be loaded exactly."
        )
    depth = max(k for k, table in enumerate(tables) if table is outermost)
    modifiers = [type(layer).__name__ for layer in layers[:depth] if _may_change_model(layer)]
    if modifiers:
        raise ValueError(
            f"env is wrapped in {modifiers[0]}, which may change rewards, actions or observations, and the "
            "table does not reflect that. Pass env.unwrapped for the bare model, or a table with the changes."
        )
    env = layers[depth]
    if getattr(env, "fickle_passenger", False):
        raise ValueError(
            "env has a fickle passenger, whose changes of destination are not in its transition table."
        )
    is_builtin = [".toy_text." in cls.__module__ for cls in type(env).__mro__ if "step" in vars(cls)]
    if any(is_builtin) and not is_builtin[0]:
        raise ValueError(
            f"{type(env).__name__} overrides the step of a built-in environment, so its table may not be its "
            "dynamics. If it is, pass env.unwrapped.P, with start=env.unwrapped.initial_state_distrib."
        )
    return env


def _find_start_distribution(env: object) -> object:
    for name in _START_ATTRIBUTES:
        if _has_own_attribute(env, name):
            return getattr(env, name)
    return (
        None
        if _get_inner_env(env) is None or _may_change_model(env)
        else _find_start_distribution(_get_inner_env(env))
    )


def _get_space_size(env: object, space: str, default: int) -> int:
    return int(getattr(getattr(env, space, None), "n", default))


def _iterate_items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def _read_columns(table: object) -> np.ndarray:
    """State, action, probability, next state, reward and flag, which is 0 where outcomes have none."""
    try:
        rows = [
            (s, a, *outcome) if len(outcome) != 3 else (s, a, *outcome, False)
            for s, actions in _iterate_items(table)
            for a, outcomes in _iterate_items(actions)
            for outcome in outcomes
        ]
        return to_float_array("P", rows).reshape(max(len(rows), 1), 6).T.copy()
    except (TypeError, ValueError):
        raise ValueError(
            "P[s][a] must list outcomes (probability, next state, reward, terminated), with states and "
            "actions numbered from 0. For other labels use MDP.from_transitions."
        ) from None
