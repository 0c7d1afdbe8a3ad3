"""``simulate``: known answers, checkpoints, limits, interruption and bad input."""

import _thread
import pickle
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from random_models import build_random_mdp
from scipy import sparse, stats

import acbook as ac
from acbook._compiler.backends.llvm.executor import LLVMExecutor
from acbook.sampled import progress

MDP = build_random_mdp(3, gamma=0.7)
POLICY = ac.Softmax.tabular(MDP)
each_cpu_backend = pytest.mark.parametrize("backend", ["numpy", "numba"])


def simulate_tabular(mdp=MDP, **changes):
    policy = ac.Softmax.tabular(mdp)
    settings = {"theta": np.zeros(policy.n_params), "alpha": 0.05, "beta": 0.1, "steps": 40} | changes
    return ac.simulate(mdp, policy, **settings)


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_default_expected_update_is_gradient_over_horizon(gamma):
    mdp = build_random_mdp(5, gamma=gamma, terminal=1)
    policy, theta = ac.Softmax.tabular(mdp), np.linspace(-1, 1, 15)
    ev = ac.evaluate(mdp, policy, theta)
    steps = ac.sample_updates(mdp, policy, theta, w=ev.v, steps=20_000, burn_in=100, runs=200).actor
    error, error_bar = abs(steps.mean(0) - ev.gradient / ev.horizon), 5 * stats.sem(steps)
    assert (error <= error_bar).all() and error_bar.max() < 0.02 * abs(steps.mean(0)).max()


@pytest.mark.parametrize(("bootstrap", "value"), [(True, 10), (False, 25 / 7)])
def test_one_state_value_depends_on_bootstrapping_at_truncation(bootstrap, value):
    mdp = ac.MDP([[[1]]], [[1]], gamma=0.9)
    out = simulate_tabular(mdp, beta=1e-3, steps=300_000, sampling=ac.Episodes(5, bootstrap=bootstrap))
    assert out.w[0, -1, 0] == pytest.approx(value, abs=5 * 1e-3 * value)  # the oscillation within an episode


def test_follow_on_trace_uses_the_previous_importance_ratio():
    mdp = ac.MDP(np.ones((1, 3, 1)), np.ones((1, 3)), gamma=0.9)
    behaviour = np.array([0.2, 0.7, 0.1])
    target = np.array([0.4, 0.35, 0.25])
    ratios, off_policy = target / behaviour, {"behaviour": [behaviour], "correction": "emphatic"}
    out = simulate_tabular(
        mdp, theta=np.log(target), alpha=0, beta=1e-9, steps=3, runs=500, sampling="unbroken", **off_policy
    )
    moves = np.diff(out.w[..., 0]) / 1e-9  # F times the ratio, since delta stays near 1
    path = np.isclose(moves[:, 0], ratios[0]) & np.isclose(moves[:, 1], 2.8 * ratios[1])
    assert set(np.round(moves[path, 2] / 2.26, 5)) == set(np.round(ratios, 5))


def test_gain_estimate_converges():
    out = simulate_tabular(objective="average", alpha=0, beta=ac.Schedule(1, 0.7, 10), steps=100_000, runs=64)
    gain = ac.evaluate_average(MDP, POLICY, np.zeros(15)).gain
    assert abs(out.gain[:, -1].mean() - gain) < 5 * stats.sem(out.gain[:, -1]) < 0.02


def test_replay_of_capacity_one_equals_online_td():
    mdp = ac.MDP(np.roll(np.eye(3), 1, 1)[:, None], [[1], [2], [4]], gamma=0.5, start=[1, 0, 0])
    plain = simulate_tabular(mdp, sampling="unbroken")
    np.testing.assert_allclose(
        simulate_tabular(mdp, sampling="unbroken", replay=1, correction="none").w, plain.w
    )
    assert not np.allclose(simulate_tabular(mdp, sampling="unbroken", replay=2, correction="none").w, plain.w)


def test_results_are_independent_of_threads_and_checkpoints(monkeypatch):
    results = []
    for threads, checkpoints in ((1, 1), (3, 37)):
        monkeypatch.setattr(LLVMExecutor, "get_thread_count", lambda threads=threads: threads)
        results.append(
            simulate_tabular(steps=2000, runs=200, checkpoints=checkpoints, backend="numba").theta[:, -1]
        )
    np.testing.assert_allclose(*results, atol=1e-11)


def test_checkpoint_argument_forms_give_expected_steps():
    assert simulate_tabular(steps=1e3).t.tolist() == list(range(0, 1001, 10))
    assert simulate_tabular(steps=3).t.tolist() == [0, 1, 2, 3]
    assert simulate_tabular(checkpoints=4).t.tolist() == [10, 20, 30, 40]
    assert simulate_tabular(checkpoints=[0, 7]).t.tolist() == [0, 7, 40]
    repeats = np.geomspace(1, 40, 30).astype(int)
    assert simulate_tabular(checkpoints=repeats).t.tolist() == sorted(set(repeats))
    assert simulate_tabular(steps=0, w=np.arange(5)).w.tolist() == [[[0, 1, 2, 3, 4]]]


@each_cpu_backend
def test_arrays_per_run_match_separate_calls(backend):
    rng = np.random.default_rng(0)
    shapes = {"theta": (15,), "w": (2,), "critic": (5, 2), "state_weights": (5,)}
    per_run = {name: rng.random((9, *shape)) for name, shape in shapes.items()}
    out = simulate_tabular(runs=9, backend=backend, **per_run)
    single = simulate_tabular(runs=9, backend="numpy", **{name: array[4] for name, array in per_run.items()})
    np.testing.assert_allclose(out.theta[4], single.theta[4], atol=1e-12)


def test_array_like_inputs_match_float64_and_are_not_modified():
    phi, theta = np.array([[1.0, 0], [2, 1], [0, 1], [1, 1], [0, 2]]), np.zeros(15)
    expected_result = simulate_tabular(critic=phi, theta=theta)
    for variant in (phi.tolist(), phi.astype(int), np.asfortranarray(phi, np.float32), sparse.csr_array(phi)):
        np.testing.assert_array_equal(
            simulate_tabular(critic=variant, theta=[0] * 15, runs=np.int32(1)).w, expected_result.w
        )
    assert not theta.any()
    expected = expected_result.resume(10).w
    phi[:] = 0
    np.testing.assert_array_equal(expected_result.resume(10).w, expected)


def test_resume_applies_and_validates_changes():
    first = simulate_tabular()
    frozen = first.resume(10, alpha=0, w=np.ones(5))
    assert (frozen.theta == first.theta[:, -1:]).all() and (frozen.w[:, 0] == 1).all()
    np.testing.assert_array_equal(frozen.resume(5).w[:, 0], frozen.w[:, -1])
    with pytest.raises(ValueError, match="alter a run's state"):
        first.resume(10, critic=np.ones((5, 2)))
    with pytest.raises(ValueError, match="seed cannot change"):
        first.resume(10, seed=1)
    with pytest.raises(ValueError, match="outside box"):
        first.resume(10, box=(0, 1))


@each_cpu_backend
def test_diverged_run_is_reported_and_does_not_affect_others(backend):
    mdp, weights = build_random_mdp(3, unavailable=4), np.ones((8, 5))
    expected = simulate_tabular(mdp, runs=8, steps=1500, state_weights=weights, backend=backend)
    weights[3] = 1e6
    out = simulate_tabular(mdp, runs=8, steps=1500, state_weights=weights, backend=backend)
    assert out.diverged.tolist() == [run == 3 for run in range(8)] and "1 diverged" in repr(out)
    np.testing.assert_array_equal(out.theta[~out.diverged], expected.theta[~out.diverged])


def test_memory_does_not_grow_with_steps():
    peaks = []
    for steps in (10, 100_000, 1_000_000):
        tracemalloc.start()
        simulate_tabular(steps=steps, checkpoints=1, backend="numba")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


@each_cpu_backend
def test_keyboard_interrupt_stops_long_simulation(backend):
    simulate_tabular(runs=64, backend=backend)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        simulate_tabular(runs=64, steps=10**12, backend=backend)


def test_progress_is_shown_only_in_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0)
    simulate_tabular()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    simulate_tabular()
    assert "simulate: 100%" in capsys.readouterr().err


UNIFORM = np.full((5, 3), 1 / 3)
NONTERMINATING_MDP = ac.MDP(
    [[[0, 0.5, 0.5]], [[0, 1, 0]], [[0, 0, 1]]], [[1], [1], [0]], gamma=1, start=[1, 0, 0], terminal=[2]
)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"theta": np.zeros(4)}, "theta must have shape"),
        ({"theta": np.zeros((3, 15))}, "theta must have shape"),
        ({"w": [1, np.nan, 0, 0, 0]}, r"w\[1\] is nan"),
        ({"critic": np.ones(5)}, "critic must have shape"),
        ({"alpha": -1}, "alpha must be"),
        ({"beta": lambda t: 1 / t}, "beta must be"),
        ({"steps": 2.5}, "steps must be an integer"),
        ({"runs": 0}, "runs must be"),
        ({"seed": None}, "seed must be"),
        ({"checkpoints": [5, 3]}, "non-decreasing"),
        ({"checkpoints": [41]}, "from 0 to 40"),
        ({"backend": "jax"}, "backend must be"),
        ({"box": (1, 2)}, "outside box"),
        ({"box": (1, -1)}, "must not exceed"),
        ({"box": 5}, "box must be"),
        ({"sampling": "online"}, "IID or Episodes, must be"),
        ({"critic_trace": 1.5}, r"must lie in \[0, 1\]"),
        ({"state_weights": [1, 1, -1, 1, 1]}, r"state_weights\[2\]"),
        ({"gain_rate": 2}, "objective='average'"),
        ({"behaviour": UNIFORM}, "name the correction"),
        (
            {"behaviour": [[1, 0, 0]] * 5, "correction": "ratios"},
            "importance sampling needs a positive probability",
        ),
        ({"correction": "ratios"}, "every ratio is 1"),
        ({"replay": 9, "correction": "emphatic"}, "time order"),
        ({"sampling": ac.IID([0.2] * 5), "actor_trace": 0.5}, "time order"),
        ({"objective": "average", "sampling": "restart"}, "no gamma"),
        ({"objective": "average", "critic": ac.Compatible()}, "without bound"),
        ({"sampling": ac.Episodes(5), "correction": "emphatic"}, "discount twice"),
        ({"critic": ac.Sarsa(), "behaviour": UNIFORM, "correction": "ratios"}, "on policy only"),
        ({"critic": ac.Compatible(), "sampling": ac.Episodes(5)}, "needs complete returns"),
        ({"mdp": NONTERMINATING_MDP}, "from state 1 the policy never terminates"),
        ({"runs": 10**10}, "GiB"),
        ({"runs": 10**4, "replay": 10**9, "correction": "none"}, "GiB"),
        ({"steps": 10**12, "checkpoints": 10**11}, "GiB"),
    ],
)
def test_invalid_argument_error_names_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        simulate_tabular(**changes)


def test_terminating_iid_sample_bootstraps_from_initial_distribution():
    mdp = ac.MDP([[[0, 1, 0]], [[0, 0, 1]], [[0, 0, 1]]], np.zeros((3, 1)), start=[1, 0, 0], terminal=[2])
    choices = {"objective": "average", "sampling": ac.IID([0, 1, 0]), "w": [5, 2, 0]}
    updates = ac.sample_updates(mdp, ac.Softmax.tabular(mdp), np.zeros(3), steps=4, runs=1, **choices)
    assert updates.critic.tolist() == [[0, 5 - 2, 0]]


def test_resume_accepts_resized_critic_with_new_weights():
    first, phi = simulate_tabular(), np.ones((5, 2))
    more = first.resume(5, critic=phi, w=[1, 2])
    assert more.w[:, 0].tolist() == [[1, 2]] * len(more.w)
    assert np.array_equal(more.theta[:, 0], first.theta[:, -1])
    with pytest.raises(ValueError, match=r"state \(w\)"):
        first.resume(5, critic=phi)
    with pytest.raises(TypeError, match="alpah is not one of the choices"):
        first.resume(5, alpah=1)


def test_pickled_result_resumes_identically():
    first = simulate_tabular(critic_trace=0.5)
    assert np.array_equal(pickle.loads(pickle.dumps(first)).resume(9).w, first.resume(9).w)


@pytest.mark.filterwarnings("error")
def test_counts_accept_narrow_numpy_dtypes():
    assert np.array_equal(
        simulate_tabular(seed=np.float32(2), steps=np.int8(9)).w, simulate_tabular(seed=2, steps=9).w
    )


@each_cpu_backend
def test_nan_memory_marks_divergence_and_infinite_memory_does_not(backend):
    def update_memory(p, x, alpha, beta):
        p.u = np.sqrt(p.u)

    memory = {"u": [[4.0], [-1.0], [np.inf]]}
    out = simulate_tabular(rule=update_memory, memory=memory, runs=3, steps=1, backend=backend)
    assert out.diverged.tolist() == [False, True, False]
    np.testing.assert_array_equal(out.memory["u"][:, -1, 0], [2, np.nan, np.inf])


def test_results_round_trip_through_npz_without_pickle(tmp_path):
    out = simulate_tabular(rule=ac.rules.differential, objective="average", runs=2)
    np.savez(tmp_path / "result.npz", allow_pickle=False, **out.to_arrays())
    loaded = np.load(tmp_path / "result.npz")
    assert sorted(loaded) == ["diverged", "gain", "memory.gain", "t", "theta", "w"]
    for name in ("diverged", "gain", "t", "theta", "w"):
        np.testing.assert_array_equal(loaded[name], getattr(out, name))
