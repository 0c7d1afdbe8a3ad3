"""The arguments of an update rule, and its tracing. No other part of the compiler knows actor-critic."""
