"""A rule whose trace differs from its execution on NumPy values is rejected, and a correct one is not."""

import copy
import itertools
import random
import subprocess
import sys
import time
from types import ModuleType

import numpy as np
import pytest
from plain_rules import assert_as_plain_numpy, create_assignment_rule
from random_models import build_random_mdp

import acbook as ac
from acbook._compiler.rule import trace, verification

MODEL = *ac.examples.stay_or_go(), 0
RNG = np.random.default_rng(0)
COUNTER_MODULE = ModuleType("counter_module")
COUNTER_MODULE.count = 0
SCHEDULE = itertools.cycle([0.0, 1.0])
LATE_SCHEDULE = (float(t > 10**6) for t in itertools.count())
GLOBAL_BUFFER = np.zeros(2)


def simulate_rule(rule, model=MODEL, **choices):
    return ac.simulate(*model, rule=rule, alpha=0.1, beta=0.2, steps=5, runs=3, backend="numpy", **choices)


def create_tabular_model(n_states, n_actions):
    mdp = build_random_mdp(3, n_states, n_actions)
    return mdp, ac.Softmax.tabular(mdp), np.zeros(n_states * n_actions)


def create_scaled_rule(get_scale):
    def rule(p, x, alpha, beta):
        ac.rules.td(p, x, alpha * get_scale(), beta)

    return rule


def increment_module_counter():
    COUNTER_MODULE.count += 1
    return COUNTER_MODULE.count > 10**6


def create_stateful_rules():
    class Sampler:
        def __call__(self, p, x, alpha, beta):
            p.w += RNG.random() < 2

    class ClassCounter:
        count = 0

        def __call__(self, p, x, alpha, beta):
            ClassCounter.count += 1

    class Noise:
        def sample(self):
            return all(RNG.random() < 2 for _ in range(2))

    rng, counts, log, counter = np.random.default_rng(0), [0], [], itertools.count()

    def increment_closure_counter():
        counts[0] += 1
        return counts[0] % 100 == 0

    def update_global_buffer(p, x, alpha, beta):
        p.w = GLOBAL_BUFFER
        p.w += x.phi

    scales = {
        "cycle": lambda: next(SCHEDULE),
        "cycle-sliced": lambda: sum(itertools.islice(SCHEDULE, 1)),
        "late-generator": lambda: next(LATE_SCHEDULE),
        "count": lambda: next(counter) > 10**6,
        "module-counter": increment_module_counter,
        "closure-counter": increment_closure_counter,
        "seeded-generator": lambda: rng.random() < 2,
        "random-module": random.random,
        "unseeded-coin": lambda: np.random.default_rng().random() < 0.5,
        "unseeded-rare-event": lambda: np.random.default_rng().random() < 1e-9,
        "default-argument": lambda noise=Noise(): noise.sample(),  # noqa: B008
        "clock": lambda: time.time() < 0,
    }
    return {name: create_scaled_rule(get_scale) for name, get_scale in scales.items()} | {
        "callable-object": Sampler(),
        "class-counter": ClassCounter(),
        "log": lambda p, x, alpha, beta: log.append(x.reward),
        "global-buffer": update_global_buffer,
    }


STATEFUL_RULES = create_stateful_rules()
ENTRY_POINTS = {
    "simulate": simulate_rule,
    "sample_updates": lambda rule: ac.sample_updates(*MODEL, rule=rule, w=[0, 0], steps=2, runs=2),
    "MeanField": lambda rule: ac.MeanField(*MODEL[:2], rule=rule).actor(0),
}


@pytest.mark.parametrize("name", STATEFUL_RULES)
def test_rule_with_external_state_is_rejected(name):
    with pytest.raises(ac.RuleError, match="Keep what changes in memory"):
        simulate_rule(STATEFUL_RULES[name])


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("is_array", [lambda v: isinstance(v, np.ndarray), lambda v: np.isscalar(v[0])])
def test_type_test_is_rejected_by_each_entry_point(is_array, entry_point):
    def rule(p, x, alpha, beta):
        ac.rules.td(p, x, alpha, beta * (1 + 1e-6 * is_array(p.w)))

    with pytest.raises(ac.RuleError, match=r"compiled rule sets p.w\[\d\] to .* test the type"):
        ENTRY_POINTS[entry_point](rule)


def test_mutation_of_an_assigned_array_is_rejected():
    def rule(p, x, alpha, beta):
        z = np.zeros(2)
        p.u = z
        z[0] = 1

    with pytest.raises(ac.RuleError, match=r"sets p.u\[0\] to 0, but .* sets it to 1\."):
        simulate_rule(rule, memory={"u": "w"})


def test_exception_on_numpy_values_only_is_reported():
    def rule(p, x, alpha, beta):
        p.w += x.missing if np.isscalar(alpha) else 1

    with pytest.raises(ac.RuleError, match="on NumPy values it raises AttributeError"):
        simulate_rule(rule)


def test_rule_whose_first_call_differs_is_rejected():
    scales = [1.0]
    with pytest.raises(ac.RuleError, match="first call differs"):
        simulate_rule(create_scaled_rule(lambda: scales.pop() if scales else 2.0))


def test_cache_seeded_generator_and_local_iterator_are_accepted():
    cache = {}

    def rule(p, x, alpha, beta):
        direction = cache.setdefault("direction", np.random.default_rng(0).normal(size=2))
        p.w += next(iter([beta])) * direction

    np.testing.assert_allclose(simulate_rule(rule).w[0, -1], np.random.default_rng(0).normal(size=2))


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("copy_array", [copy.deepcopy, copy.copy, np.copy])
def test_copy_of_updated_weights_on_100_states(copy_array, backend):
    def rule(p, x, alpha, beta):
        ac.rules.td(p, x, alpha, beta)
        p.u = copy_array(p.w)
        p.w += x.phi_next

    assert_as_plain_numpy(rule, *create_tabular_model(100, 2), backend=backend, memory={"u": "w"})


ILL_CONDITIONED_FORMULAS = {
    "sign-of-zero-sum": lambda p, x: np.sign(x.psi.sum()),
    "zero-sum-equality": lambda p, x: 1.0 * (x.psi.sum() == 0),
    "centred-sum": lambda p, x: 1e20 * (p.theta - p.theta.mean()).sum(),
    "tied-sums": lambda p, x: 1.0 * (p.theta @ p.theta > np.sum(p.theta**2)),
    "floor-at-integer": lambda p, x: np.floor(np.sum(p.theta / p.theta.sum())),
    "chaotic": lambda p, x: np.sin(1e15 * p.theta.sum()),
    "difference-quotient": lambda p, x: ((p.theta + 1e-12).sum() - p.theta.sum()) / 1e-12,
    "overflow": lambda p, x: np.tanh(np.sum(np.exp(2000 * p.w) * x.phi)),
    "nan-branch": lambda p, x: np.where(np.linalg.norm(x.psi / np.sqrt(p.theta)) > 0, 1.0, 2.0),
}


@pytest.mark.parametrize("name", ILL_CONDITIONED_FORMULAS)
@pytest.mark.parametrize("shape", [(2, 2), (5, 3), (40, 4), (9, 11)])
def test_ill_conditioned_or_discontinuous_rule_is_accepted(name, shape):
    rule = create_assignment_rule("c", ILL_CONDITIONED_FORMULAS[name])
    assert simulate_rule(rule, create_tabular_model(*shape), memory={"c": 0}).t[-1] == 5


def test_verification_runs_once_for_an_unchanged_rule(monkeypatch):
    calls, scale = [], 2.0
    monkeypatch.setattr(trace, "verify_rule", lambda inputs: calls.append(verification.verify_rule(inputs)))
    rule = create_scaled_rule(lambda: scale)
    result = simulate_rule(rule).resume(5)
    assert len(calls) == 1
    scale = 3.0
    result.resume(5)
    assert len(calls) == 2


SCRIPT = """import acbook as ac
def rule(p, x, alpha, beta):
    p.w += max(x.reward, 0)
ac.simulate(*ac.examples.stay_or_go(), 0, rule=rule, alpha=0.1, beta=0.1, steps=5)
"""


def test_script_traceback_omits_the_tracer():
    stderr = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True).stderr
    assert "In rule, line 3" in stderr
    assert stderr.count("Traceback") == 1
    assert sum("_compiler" in line for line in stderr.splitlines() if "File" in line) == 1


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_traceback_of_each_entry_point_omits_the_tracer(entry_point):
    with pytest.raises(ac.RuleError, match="cannot use if") as caught:
        ENTRY_POINTS[entry_point](create_assignment_rule("w", lambda p, x: p.w + max(x.reward, 0)))
    assert not [entry for entry in caught.traceback if entry.path.parent.name == "tracing"]


def test_ipython_shows_only_the_message():
    command = [sys.executable, "-m", "IPython", "--no-banner", "--HistoryManager.enabled=False", "-c", SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = (result.stdout + result.stderr).strip().splitlines()
    assert len(lines) == 2
    assert lines[0].startswith("RuleError: A rule cannot use if")
    assert lines[1].endswith("p.w += max(x.reward, 0)")
