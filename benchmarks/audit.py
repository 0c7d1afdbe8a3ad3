"""Count the audit's verdicts on correct, undertrained, noisy and faulty agents with random settings."""

import sys
import time
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
from timing import print_rows

import acbook as ac

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from audit_agents import FAULT_CODES, Network, build_trainer

OUTCOMES = "passed", "inconclusive", "all faults named", "some faults named", "wrong code"


def sample_table_options(rng):
    batch_length = int(rng.choice([2, 5, 11, 16, 64]))
    return {"batch_length": batch_length, "updates": max(60, 1500 // batch_length)}


def sample_network_options(rng):
    batch_length = int(rng.choice([5, 11, 16]))
    options = {"model_class": Network, "learning_rate": 0.02, "anneals": True}
    return options | {"batch_length": batch_length, "updates": 400}


def sample_undertrained_table_options(rng):
    options = {"learning_rate": rng.uniform(0.3, 1.1), "initial_scale": rng.choice([0, 0.1, 1])}
    return options | {"batch_length": 60, "updates": int(rng.integers(1, 7))}


def sample_undertrained_network_options(rng):
    return {"model_class": Network, "updates": int(rng.integers(5, 80))}


def sample_noisy_network_options(rng):
    return {"model_class": Network, "learning_rate": rng.uniform(0.1, 0.5), "batch_length": 5}


def classify_audit(faults, sample_options, seed):
    """Audit one agent. Its lambda is random, and the audit receives it at every second seed."""
    rng = np.random.default_rng(seed)
    gae_lambda = float(rng.choice([0.1, 0.5, 0.8, 0.95, 1.0] + ([] if faults else [0.0])))
    train = build_trainer(*faults, gae_lambda=gae_lambda, seed=seed, **sample_options(rng))
    report = ac.audit_agent(train, gae_lambda=gae_lambda if seed % 2 else None)
    named, expected = set(report.faults), {FAULT_CODES[fault] for fault in faults}
    if named - expected:
        print(f"{faults}, seed {seed}, lambda {gae_lambda}: {report.faults}", file=sys.stderr)
        return "wrong code"
    if not named:
        return report.verdict
    return "all faults named" if named == expected else "some faults named"


def count_outcomes(title, fault_sets, sample_options):
    start_time = time.process_time()
    counts = Counter(classify_audit(faults, sample_options, seed) for seed, faults in enumerate(fault_sets))
    seconds = (time.process_time() - start_time) / len(fault_sets)
    return [title, str(len(fault_sets)), *(str(counts[outcome]) for outcome in OUTCOMES), f"{seconds:.2f}"]


if __name__ == "__main__":
    correct, singles = [()] * 100, [(fault,) for fault in FAULT_CODES]
    pairs = [(a, b) for a, b in combinations(FAULT_CODES, 2) if FAULT_CODES[a] != FAULT_CODES[b]]
    studies = [
        ("Correct table", correct, sample_table_options),
        ("Correct table, 1 to 6 updates", correct, sample_undertrained_table_options),
        ("Correct network, 5 to 79 updates", correct, sample_undertrained_network_options),
        ("Correct network, learning rate 0.1 to 0.5", correct, sample_noisy_network_options),
        ("Table, one fault", singles * 8, sample_table_options),
        ("Table, one fault, 1 to 6 updates", singles * 8, sample_undertrained_table_options),
        ("Table, two faults", pairs, sample_table_options),
        ("Network, one fault", singles * 2, sample_network_options),
        ("Correct network", correct, sample_network_options),
    ]
    header = ["agent", "audits", *OUTCOMES, "CPU seconds per audit"]
    print_rows("Verdicts of audit_agent", header, (count_outcomes(*study) for study in studies))
