"""Schedule a step as stages, each of which processes a whole block of runs before the next begins.

A stage is vectorised across runs, or takes one run at a time and vectorises its loops. Short stages let the
cache misses and the dependency chains of different runs overlap.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from acbook._compiler.ir.ops import REDUCTIONS, WRITES, Op
from acbook._compiler.ir.program import PER_RUN, Node

_MEMORY_WRITES = *WRITES, Op.SCATTER
_MEMORY_ACCESSES = *_MEMORY_WRITES, Op.LOAD, Op.GATHER
#: The users of these operations belong to a later stage.
_STAGE_BOUNDARIES = Op.ADDRESS, Op.EXP, Op.EXP_NONPOSITIVE, *REDUCTIONS


@dataclass
class Stage:
    is_across_runs: bool = True
    inputs: list[Node] = field(default_factory=list)  # registers, and results of earlier stages
    operations: list[Node] = field(default_factory=list)


def _find_inputs(operation: Node) -> list[Node]:
    """Return the per-run values that ``operation`` or its body reads from outside it."""
    nodes = dict.fromkeys(operation.walk())
    args = dict.fromkeys(arg for node in nodes for arg in node.args)
    return [arg for arg in args if arg.variability == PER_RUN and arg not in nodes]


def schedule_stages(operations: list[Node]) -> list[Stage]:
    """Put each operation in the earliest possible stage. Even stages are vectorised across runs."""
    stages: dict[int, Stage] = defaultdict(Stage)
    defining_stage: dict[Node, int] = defaultdict(int)
    last_read: dict[object, int] = defaultdict(int)  # by array or register
    last_write: dict[str, int] = defaultdict(int)
    scheduled = (node for node in operations if node.op is not Op.READ_REGISTER)
    # Registers are written last, so that every read gets the value from before the step.
    for operation in sorted(scheduled, key=lambda node: node.op is Op.WRITE_REGISTER):
        nodes, inputs = list(operation.walk()), _find_inputs(operation)
        bounds = [defining_stage[node] + (node.op in _STAGE_BOUNDARIES) for node in inputs]
        bounds += [last_write[node.array] for node in nodes if node.op in _MEMORY_ACCESSES]
        bounds += [last_read[node.array] for node in nodes if node.op in _MEMORY_WRITES]
        if operation.op is Op.WRITE_REGISTER:
            bounds.append(last_read[operation.array, operation.literal])
        index, is_across_runs = max(bounds, default=0), operation.op not in (Op.LOOP, *WRITES)
        if (index % 2 == 0) != is_across_runs:
            index += 1
        for node in nodes:
            defining_stage[node] = index
            if node.op in _MEMORY_ACCESSES:
                last_access = last_write if node.op in _MEMORY_WRITES else last_read
                # Accesses after a loop's writes move to the next stage, where their cache misses overlap.
                is_loop_write = node.op in WRITES and node is not operation
                last_access[node.array] = max(last_access[node.array], index + is_loop_write)
        stage = stages[index]
        for node in inputs:
            if (node.op is Op.READ_REGISTER or defining_stage[node] < index) and node not in stage.inputs:
                stage.inputs.append(node)
                last_read[node.array, node.literal] = max(last_read[node.array, node.literal], index)
        stage.operations.append(operation)
        stage.is_across_runs = is_across_runs
    return [stages[index] for index in sorted(stages)]
