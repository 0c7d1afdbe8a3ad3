"""Time the loaders and `unroll`, at a usual size and at ten times that: python benchmarks/models.py

Each model has 2 actions with 5 outcomes each. Time is processor time. Memory is the most that the call
allocates beyond its input, and is measured in a second call because tracing slows it.
"""

import time
import tracemalloc
from functools import partial

import numpy as np
import pandas
from scipy import sparse
from timing import format_duration, print_table

import acbook as ac

A, OUTCOMES = 2, 5


def generate_calls(S):
    """Yield a name and a call for each way to build a model of S states. Inputs are built lazily."""
    rng = np.random.default_rng(0)
    pair = np.repeat(np.arange(S * A), OUTCOMES)
    next_state, reward = rng.integers(S, size=len(pair)), rng.normal(size=len(pair))
    probability = rng.dirichlet(np.ones(OUTCOMES), S * A).ravel()
    P = sparse.csr_array((probability, (pair, next_state)), (S * A, S))
    yield "Sparse arrays", partial(ac.MDP, P, reward[: S * A].reshape(S, A))

    columns = {
        "state": pair // A,
        "action": pair % A,
        "next": next_state,
        "probability": probability,
        "reward": reward,
    }
    frame = pandas.DataFrame(columns).sample(frac=1, random_state=0)
    yield "Rows in an array", partial(ac.MDP.from_transitions, frame.to_numpy())
    yield "Rows as tuples", partial(ac.MDP.from_transitions, list(frame.itertuples(index=False, name=None)))
    named = frame.assign(state="s" + frame.state.astype(str), next="s" + frame.next.astype(str))
    yield "A data frame with names", partial(ac.MDP.from_transitions, named)

    yield "A Gymnasium table", partial(ac.MDP.from_gymnasium, ac.MDP.from_transitions(frame).as_env().P)
    small = ac.MDP.from_transitions(frame[frame.state < S // 100].assign(next=lambda f: f.next % (S // 100)))
    yield "`unroll(100)`", partial(small.unroll, 100)


def measure_cost(call):
    start = time.process_time()
    call()
    seconds = time.process_time() - start
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{format_duration(seconds)}, {peak / 1e6:.0f} MB"


if __name__ == "__main__":
    sizes = 10_000, 100_000
    costs = [{name: measure_cost(call) for name, call in generate_calls(S)} for S in sizes]
    header = ["From", *(f"{S:,} states, {S * A * OUTCOMES:,} outcomes" for S in sizes)]
    print_table("Making a model", header, [[name, *(column[name] for column in costs)] for name in costs[0]])
