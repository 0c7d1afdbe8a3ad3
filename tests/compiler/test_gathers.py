"""Vectorising across runs preserves results, with inactive lanes, aliased addresses and large offsets."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from plain_rules import assert_as_plain_numpy
from random_models import build_random_mdp

import acbook as ac
from acbook._compiler.backends import get_executor_class
from acbook._compiler.backends.llvm.gathers import OFFSET_LIMIT
from acbook._compiler.ir.builder import build_program
from acbook._compiler.ir.program import infer_array_specs
from acbook._compiler.tracing.loops import ArrayRef, iterate_range, reduce_sum

pytestmark = pytest.mark.backend_agreement


def create_tabular_model(S, A, **options):
    mdp = build_random_mdp(2, S, A, gamma=0.8, **options)
    return mdp, ac.Softmax.tabular(mdp), np.zeros(S * A)


@pytest.mark.parametrize("choices", [{}, {"critic_trace": 0.5}, {"replay": 5, "correction": "none"}])
def test_trajectory_is_bitwise_independent_of_run_count(choices):
    model, options = (
        create_tabular_model(11, 3),
        {"alpha": 0.1, "beta": 0.2, "steps": 60, "backend": "numba"} | choices,
    )
    expected = ac.simulate(*model, runs=200, **options)
    for runs in (2, 7, 8, 9, 33, 64, 65, 131):
        np.testing.assert_array_equal(ac.simulate(*model, runs=runs, **options).theta, expected.theta[:runs])


@pytest.mark.parametrize("A", [*range(1, 10), 12, 16, 17, 18, 24, 25, 67])
def test_tabular_td_matches_numpy_for_each_action_count(A):
    model = create_tabular_model(4, A, unavailable=A > 1)
    theta = np.random.default_rng(A).normal(size=4 * A)
    expected, actual = (
        ac.simulate(*model[:2], theta, alpha=0.3, beta=0.2, steps=40, runs=11, backend=backend)
        for backend in ("numpy", "numba")
    )
    np.testing.assert_allclose(actual.theta, expected.theta, atol=1e-12)
    assert_as_plain_numpy(ac.rules.td, *model[:2], theta, backend="numba")


@pytest.mark.parametrize("A", [5, 16, 40])
def test_action_frequencies_match_softmax_including_zeros(A):
    rng = np.random.default_rng(A)
    logits = np.where(np.arange(A) % 3 == 1, -1e4, rng.normal(size=A))
    mdp = ac.MDP(np.ones((1, A, 1)), np.zeros((1, A)), gamma=0.5)

    def count_visits(p, x, alpha, beta):
        p.visits[x.action] += 1

    options = {"alpha": 0, "beta": 0, "steps": 10_000, "runs": 100, "memory": {"visits": np.zeros(A)}}
    out = ac.simulate(mdp, ac.Softmax.tabular(mdp), logits, rule=count_visits, backend="numba", **options)
    expected = 1e6 * np.exp(logits) / np.exp(logits).sum()
    assert np.all(abs(out.memory["visits"][:, -1].sum(axis=0) - expected) <= 5 * np.sqrt(expected))


def test_aliased_and_distant_indices_match_plain_numpy():
    def rule(p, x, alpha, beta):
        for k in (0, 1, 2, OFFSET_LIMIT - 1, OFFSET_LIMIT, OFFSET_LIMIT + 1, 3 * OFFSET_LIMIT):
            p.m[x.state + k] += p.m[x.next_state + 1] + p.m[k]
            p.m[x.next_state + k + (x.action == 1)] += p.m[x.next_state + k] / 3
        p.m[x.state - 2 + 5] = p.m[x.state + 1] * p.m[x.state + (x.action == 0)]

    memory = {"m": np.random.default_rng(0).normal(size=3 * OFFSET_LIMIT + 4) / 9}
    assert_as_plain_numpy(rule, *create_tabular_model(3, 2), backend="numba", memory=memory, runs=11)


def test_register_is_stored_before_it_is_overwritten():
    def rule(p, x, alpha, beta):
        p.last[x.next_state] = p.t
        p.w[x.state] = p.pair[0]
        p.t += 1
        p.pair = p.pair + p.pair[1]

    memory = {"last": np.full(3, -1.0), "t": 0, "pair": np.array([5.0, 7.0])}
    out = assert_as_plain_numpy(rule, *create_tabular_model(3, 2), backend="numba", memory=memory)
    assert out.memory["last"][:, 1].max() == 0


def copy_before_guard_page(values):
    """Return a copy that is directly followed by a page that can be neither read nor written."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[size:].ctypes.data), mmap.PAGESIZE, 0) == 0
    copy = pages[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 7])
def test_kernel_accesses_nothing_past_array_end(n):
    """Inactive lanes hold a sum of 0, from which their index would be far out of range."""
    shared = {"table": np.arange(40, dtype=np.uint32)}
    per_run = {"x": np.zeros((3, 600)), "ones": np.ones((3, 20), np.int64)}

    def take_step():
        inactive_offset = (20 - reduce_sum(20, ArrayRef("ones").__getitem__)) * 10**12
        for k in iterate_range(n):
            ArrayRef("x").accumulate(
                inactive_offset + (600 - n) + k, ArrayRef("table")[(40 - n) + inactive_offset + k]
            )

    program, tables, _ = build_program(take_step, infer_array_specs(shared, per_run))
    executor = get_executor_class("numba")(
        program,
        tables | {"table": copy_before_guard_page(shared["table"])},
        per_run | {"x": copy_before_guard_page(per_run["x"])},
    )
    executor.advance({}, 2)
    np.testing.assert_array_equal(
        executor.read("x"), [[0] * (600 - n) + [2 * k for k in range(40 - n, 40)]] * 3
    )
