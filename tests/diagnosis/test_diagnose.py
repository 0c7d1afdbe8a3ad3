"""The report: its fields against independent answers, degenerate models, size limits and rendering."""

import dataclasses
import re
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose
from random_models import build_random_mdp, build_random_policy
from scipy import sparse
from scipy.special import expit, logit
from sparse_models import build_sparse_mdp
from toy_text import TABLES

import acbook as ac
from acbook import examples, theory
from acbook.diagnosis.analyses import ANALYSES
from acbook.models.validation import NoAnswer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FIELDS = [name for _, _, names, _ in ANALYSES for name in names]
OFF_POLICY = {"stable_off_policy", "off_policy_cosine"}
REVERSING_FEATURES = [[2], [1]]
DISCOUNTED = {"monte_carlo_variance", "distribution_mismatch", "mismatch", "visit_mismatch", "transfer_error"}
ANGLES = {"cosine", "unbroken_cosine", "unbroken_error"}


def build_validated_report(*arguments, **options):
    """A report, after checking that every field has either a value or a reason, and that none is NaN."""
    report = ac.diagnose(*arguments, **options)
    assert set(report.reasons) == {name for name in FIELDS if getattr(report, name) is None}
    for name in set(FIELDS) - set(report.reasons) - {"destination"}:
        assert not np.isnan(getattr(report, name)).any(), name
    assert not re.search(r"\b(nan|inf|None)\b", repr(report))
    return report


def diagnose_uniform_policy(mdp, **options):
    return build_validated_report(mdp, ac.Softmax.tabular(mdp), np.zeros(mdp.R.size), **options)


def compute_cosine(x, y):
    return x @ y / np.sqrt((x @ x) * (y @ y))


@pytest.mark.parametrize(("gamma", "terminal"), [(0.9, 0), (0.8, 1), (1, 2)])
def test_fields_match_their_definitions(gamma, terminal):
    mdp = build_random_mdp(3, 6, gamma=gamma, terminal=terminal, unavailable=2)
    (policy, theta), rng = build_random_policy(3, mdp), np.random.default_rng(0)
    features, b = rng.normal(size=(6, 2)), (0.2 + rng.random((6, 3))) * mdp.available
    b /= b.sum(axis=1, keepdims=True)
    report = build_validated_report(mdp, policy, theta, features, b)

    is_live, pi, psi = ~mdp.is_terminal, policy.probabilities(theta, mdp), policy.score(theta, mdp)
    P, r, phi = mdp.P, np.where(mdp.available, mdp.R, 0), features * is_live[:, None]
    R = sparse.csr_array((mdp.outcomes.reward, mdp.outcomes.next, mdp.outcomes.first)).toarray()
    R, P_pi = R.reshape(P.shape), np.einsum("sa,sat->st", pi, P)
    bellman, r_pi = np.eye(6) - gamma * P_pi, (pi * r).sum(axis=1)
    v = np.linalg.solve(bellman, r_pi)

    def compute_occupancy(table):
        visits = np.linalg.solve(np.eye(6) - gamma * np.einsum("sa,sat->ts", table, P), mdp.start) * is_live
        return visits / visits.sum()

    def solve_td(distribution):
        return phi @ np.linalg.solve(phi.T * distribution @ bellman @ phi, phi.T * distribution @ r_pi)

    def compute_update(distribution, values):
        return np.einsum("s,sa,sak,sa->k", distribution, pi, psi, r + gamma * P @ values)

    def compute_variance(squares, mean):
        return np.einsum("s,sa,sa,sa->", d, pi, (psi**2).sum(axis=-1), squares) - mean @ mean

    d, reset = compute_occupancy(pi), (P_pi * is_live + (1 - P_pi @ is_live)[:, None] * mdp.start)
    nu = np.linalg.matrix_power(reset, 500)[0]
    critic_values, true, unbroken = solve_td(d), compute_update(d, v), compute_update(nu, v)
    up, down = (ac.evaluate(mdp, policy, theta + h * np.eye(3)).J for h in (1e-5, -1e-5))
    fitted = phi @ np.linalg.solve(phi.T * d @ phi, phi.T * d @ v)
    first = (P * (R**2 + 2 * gamma * R * v)).sum(axis=-1)
    second = np.linalg.solve(np.eye(6) - gamma**2 * P_pi, (pi * first).sum(axis=1))
    deltas = R + gamma * critic_values - critic_values[:, None, None]
    distances = [abs(np.linalg.matrix_power(reset, t) - nu)[is_live].sum(axis=1).max() / 2 for t in range(50)]
    expected = {
        "J": mdp.start @ v,
        "actor_direction": compute_update(d, critic_values),
        "true_direction": true,
        "cosine": compute_cosine(compute_update(d, critic_values), up - down),
        "unbroken_cosine": compute_cosine(unbroken, true),
        "unbroken_error": np.linalg.norm(unbroken - true) / np.linalg.norm(true),
        "critic_error": np.sqrt(d @ (critic_values - v) ** 2),
        "best_fit_error": np.sqrt(d @ (fitted - v) ** 2),
        "critic_values": critic_values,
        "off_policy_cosine": compute_cosine(
            compute_update(compute_occupancy(b), solve_td(compute_occupancy(b))), true
        ),
        "monte_carlo_variance": compute_variance(first + gamma**2 * P @ second, true),
        "td_variance": compute_variance((P * deltas**2).sum(axis=-1), compute_update(d, critic_values)),
        "mixing_time": np.argmax(np.array(distances) <= 0.25),
    }
    for name, value in expected.items():
        assert_allclose(getattr(report, name), value, rtol=1e-7, atol=1e-12, err_msg=name)
    assert set(report.reasons) == {"critical_ratio"}


def test_stay_or_go_reversing_critic_converges_to_the_worst_policy():
    report = build_validated_report(*examples.stay_or_go(), 0, critic=[[2], [1]])
    assert report.cosine == -1 and "lowers J" in report.lines[2].text
    assert report.critical_ratio is None and not report.destination.settled
    assert_allclose(report.destination.J[-1], 1 / (1 - 0.9), rtol=1e-5)
    assert "stopped at Σα = 2.5e+07" in report.lines[12].text


def test_wrong_way_single_trajectory_update_opposes_the_gradient():
    report = build_validated_report(*examples.wrong_way(), 0)
    assert (report.cosine, report.unbroken_cosine) == (1, -1) and report.unbroken_error > 1


def test_on_policy_lines_ignore_the_behaviour_policy():
    fork = build_validated_report(
        *examples.aliased_fork(), logit([0.9, 0.9]), behaviour=examples.FORK_BEHAVIOUR
    )
    assert fork.off_policy_cosine == pytest.approx(compute_cosine(np.array([0.0765, -9 / 800]), np.ones(2)))
    assert fork.destination.J[-1] == pytest.approx(2, abs=1e-4)  # off-policy it would converge to 1
    pair = build_validated_report(
        *examples.w_to_2w(), 40, examples.ONE_TWO_FEATURES, examples.sticky_behaviour()
    )
    assert pair.stable_off_policy is False and pair.critical_ratio == np.inf
    assert "On-policy" in fork.lines[12].text and "on-policy" in pair.lines[11].text


def test_batch_size_is_the_variance_over_the_squared_mean():
    monte_carlo_text, td_text = (
        line.text for line in build_validated_report(*examples.one_state(), 0).lines[8:10]
    )
    assert "About 100 independent" in monte_carlo_text  # (1981 / 304) / (1 / 4)^2 = 104
    assert td_text.startswith("0, ") and "ratio of at least 1" in td_text


def test_baird_star_is_stable_only_on_policy():
    report = build_validated_report(
        *examples.baird_star(), 40, examples.BAIRD_FEATURES, examples.BAIRD_BEHAVIOUR
    )
    assert report.stable_on_policy is True and report.stable_off_policy is False
    assert "0.239 β" in report.lines[6].text
    assert (
        build_validated_report(*examples.baird_star(), 40, None, examples.BAIRD_BEHAVIOUR).stable_off_policy
        is True
    )


def test_critical_ratio_is_finite_infinite_or_zero():
    report = build_validated_report(*examples.cycling(reward_scale=2), 0)
    assert report.critical_ratio == pytest.approx(3 / 8)
    assert set(report.reasons) == ANGLES | OFF_POLICY | {"destination"}
    assert "gradient is zero" in report.reasons["cosine"] and report.actor_direction == pytest.approx(0)
    assert build_validated_report(*examples.short_corridor(), logit(2 - np.sqrt(2))).critical_ratio == np.inf
    assert build_validated_report(*examples.two_step_mismatch(), 0).critical_ratio == np.inf
    assert build_validated_report(*examples.cycling(reward_scale=-1), 0).critical_ratio == 0


@pytest.mark.parametrize(("reward", "feature"), [(1, 1), (1e-9, 1), (1e9, 1), (1, 1e-4), (1, 1e4)])
def test_reduced_ode_finds_the_short_corridor_optimum_in_any_units(reward, feature):
    corridor, policy = examples.short_corridor()
    mdp = ac.MDP(corridor.P, reward * corridor.R, 1, corridor.start, [3])
    report = build_validated_report(mdp, ac.Softmax(feature * policy.features), -2 / feature)
    assert report.cosine == pytest.approx(1) and report.destination.settled
    assert_allclose(expit(feature * report.destination.theta), 2 - np.sqrt(2), rtol=1e-6)
    assert_allclose(report.destination.J[-1], -reward * (6 + 4 * np.sqrt(2)))


def test_reduced_ode_stops_at_its_budget_and_matches_slow_flow(monkeypatch):
    monkeypatch.setattr(ac.limits, "MAX_DIAGNOSIS_EVALUATIONS", 100)
    (mdp, policy), phi = examples.gridworld(), ac.group_features(np.arange(25) // 5)
    report = build_validated_report(mdp, policy, np.zeros(100), phi)
    end = report.destination
    flow = ac.MeanField(mdp, policy, phi).slow_flow(np.zeros(100), times=end.t)
    assert_allclose(end.J, ac.evaluate(mdp, policy, flow.theta).J, rtol=1e-3, atol=1e-3)
    assert "budget of 100 evaluations was exhausted" in report.lines[12].text and not end.settled


def test_reduced_ode_failure_keeps_the_earlier_points():
    mdp = ac.MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, 0], [0, 0]], 1, terminal=[1])
    report = diagnose_uniform_policy(mdp)  # staying earns for ever, so the actor learns never to terminate
    assert "infinite" in report.reasons["best_J"] and report.destination.J[-1] > 1e3

    mdp = ac.MDP(mdp.P, [[1, 0], [0, 0]], 1, terminal=[1])
    end = build_validated_report(mdp, ac.Softmax.tabular(mdp), [15, 0, 0, 0]).destination
    assert "next step failed" in end.stopped and end.J[-1] > end.J[0]


def test_biased_equilibrium_has_no_cosine_although_the_gradient_is_nonzero():
    report = build_validated_report(*examples.short_corridor(), 0, critic=np.zeros((4, 1)))
    assert "expected update is zero" in report.reasons["cosine"] and report.unbroken_cosine == 1
    assert report.stable_on_policy and report.critic_error == pytest.approx(report.best_fit_error)


def test_missing_gamma_selects_average_reward():
    mdp, policy = examples.invest(gamma=None)
    report, expected = (
        build_validated_report(mdp, policy, 0.3, behaviour=[[0.5, 0.5]] * 2),
        ac.evaluate_average(mdp, policy, 0.3),
    )
    assert_allclose([report.J, report.best_J], [expected.gain, 1.5])
    assert_allclose([report.actor_direction, report.true_direction], [expected.gradient] * 2)
    assert_allclose(report.values, expected.h)
    deltas = mdp.R[..., None] - expected.gain + expected.h - expected.h[:, None, None]
    mass = expected.stationary[:, None] * expected.policy * policy.score(0.3)[..., 0] ** 2
    assert_allclose(report.td_variance, (mass[..., None] * mdp.P * deltas**2).sum() - expected.gradient**2)
    assert set(report.reasons) == DISCOUNTED | {"critical_ratio"}
    assert build_validated_report(*examples.invest(), 0.3, objective="average").J == report.J
    aggregated = build_validated_report(mdp, policy, 0.3, critic=[[1], [1]])
    assert_allclose(aggregated.critic_error, np.sqrt(expected.stationary @ expected.h**2))


@pytest.mark.parametrize("linear", [False, True])
def test_average_reward_td_variance_includes_the_reset(linear):
    mdp = build_random_mdp(2, gamma=None, terminal=1)
    (policy, theta), phi = build_random_policy(2, mdp), np.vander(np.arange(5), 2) if linear else None
    covariance = ac.MeanField(mdp, policy, phi, objective="average").long_run_covariance(theta, lags=False)
    assert_allclose(
        build_validated_report(mdp, policy, theta, phi).td_variance, covariance.diagonal()[:3].sum()
    )


def test_periodic_chain_has_infinite_mixing_time():
    report = build_validated_report(*examples.ring(), np.zeros(3))
    assert report.mixing_time == np.inf and pytest.approx(1 / 3) == report.J


def test_multichain_model_omits_only_fields_that_need_a_unique_stationary_distribution():
    mdp = ac.MDP(np.eye(3)[[[1, 2], [1, 1], [2, 2]]], [[0, 0], [1, 1], [0, 0]], 0.9, [1, 0, 0])
    report = diagnose_uniform_policy(mdp)
    missing = {"unbroken_cosine", "unbroken_error", "mixing_time"}
    assert set(report.reasons) == missing | OFF_POLICY | {"critical_ratio"}
    assert all("multichain" in report.reasons[name] for name in missing)
    assert_allclose([report.J, report.destination.J[-1]], [4.5, 9], rtol=1e-5)
    assert "multichain" in diagnose_uniform_policy(mdp.replace(gamma=None)).reasons["J"]


@pytest.mark.parametrize("gamma", [0, 0.9, 1, None])
@pytest.mark.parametrize("linear", [False, True])
def test_unreachable_nonterminating_state_changes_no_field(gamma, linear):
    small = build_random_mdp(1, 4, 2, gamma, terminal=1).replace(start=[1, 0, 0, 0])
    P = np.pad(small.P, [(0, 1), (0, 0), (0, 1)])
    P[4, :, 4] = 1
    large = ac.MDP(P, np.vstack([small.R, [-5, -5]]), gamma, np.eye(5)[0], [3])
    phi = np.random.default_rng(0).normal(size=(5, 2))
    small = ac.MDP(small.P, small.R, gamma, small.start, [3])
    one, other = (
        diagnose_uniform_policy(mdp, critic=phi[: mdp.n_states] if linear else None) for mdp in (small, large)
    )
    for name in ("J", "cosine", "unbroken_error", "critic_error", "td_variance", "mixing_time"):
        assert_allclose(getattr(other, name), getattr(one, name), atol=1e-10, err_msg=name)


def test_nonterminating_model_reports_only_the_mixing_time():
    report = build_validated_report(*examples.one_state(gamma=1), 0)
    assert set(FIELDS) - set(report.reasons) == {"mixing_time"}
    assert repr(report).count("gamma = 1") == 1


@pytest.mark.parametrize("theta", [-1000, -50, 50, 1000])
@pytest.mark.parametrize("critic", [None, REVERSING_FEATURES, np.eye(2)])
def test_saturated_policy_is_not_an_equilibrium_and_has_a_cosine_until_underflow(theta, critic):
    report = build_validated_report(*examples.stay_or_go(), theta, critic)
    assert report.cosine == (None if abs(theta) > 700 else -1 if critic is REVERSING_FEATURES else 1)
    assert report.critical_ratio is None and report.stable_on_policy
    assert_allclose(report.destination.J, 10 if theta < 0 else 3.6 / 0.19)


def test_behaviour_without_coverage_omits_only_the_off_policy_fields():
    report = build_validated_report(*examples.stay_or_go(), 0, behaviour=[[1, 0], [0.5, 0.5]])
    assert set(report.reasons) == OFF_POLICY | {"critical_ratio"}
    assert "behaviour[0, 1] is 0" in report.reasons["stable_off_policy"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mdp": examples.stay_or_go()}, "mdp must be"),
        ({"policy": examples.forest().policy}, "does not fit"),
        ({"theta": [[0], [1]]}, "not a batch"),
        ({"theta": np.nan}, "theta"),
        ({"critic": [1, 2]}, "critic must have shape"),
        ({"behaviour": [[1, 1], [1, 0]]}, "sum of behaviour"),
        ({"critic": ac.Compatible()}, "use MeanField"),
        ({"objective": "total"}, "objective"),
        ({"mdp": examples.stay_or_go(None).mdp, "objective": "discounted"}, "no gamma"),
    ],
)
def test_invalid_input_raises(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ac.diagnose(**examples.stay_or_go()._asdict() | {"theta": 0} | changes)


@pytest.mark.parametrize("name", ["mixing_time", "best_fit", "value_error"])
def test_unexpected_exception_propagates(monkeypatch, name):
    monkeypatch.setattr(theory, name, lambda *_, **__: np.ones(2) + np.ones(3))
    with pytest.raises(ValueError, match="broadcast") as error:
        ac.diagnose(*examples.stay_or_go(), 0, REVERSING_FEATURES)
    assert not isinstance(error.value, NoAnswer)


@pytest.mark.parametrize(("name", "options"), TABLES)
@pytest.mark.parametrize("gamma", [0.99, 1, None])
def test_every_toy_text_table_is_evaluated_solved_simulated_and_diagnosed(name, options, gamma, monkeypatch):
    monkeypatch.setattr(ac.limits, "MAX_DIAGNOSIS_EVALUATIONS", 100)
    mdp = ac.MDP.from_gymnasium(gymnasium.make(name, **options), gamma)
    policy, theta, S = ac.Softmax.tabular(mdp), np.zeros(mdp.R.size), mdp.n_states
    phi = ac.group_features(np.arange(S) * 4 // S) if gamma == 0.99 else None
    report = build_validated_report(mdp, policy, theta, phi, policy.probabilities(theta))
    if gamma is None:
        J, best = ac.evaluate_average(mdp, policy, theta).gain, ac.optimal_average(mdp).gain
    else:
        J, best = ac.evaluate(mdp, policy, theta).J, ac.optimal(mdp).J
    assert_allclose([report.J, report.best_J, report.off_policy_cosine], [J, best, report.cosine])
    assert set(report.reasons) == {"critical_ratio"} | (DISCOUNTED if gamma is None else set())
    assert report.stable_on_policy and J < report.destination.J[-1] <= best + 1e-9

    objective = "average" if gamma is None else "discounted"
    settings = {"critic": phi, "objective": objective, "backend": "numpy", "runs": 32}
    w = np.linspace(0, 1, S if phi is None else 4)  # from 0, no parameter would change until the first reward
    out = ac.simulate(mdp, policy, theta, w=w, alpha=1e-3, beta=0.01, steps=300, checkpoints=1, **settings)
    has_changed = out.theta[:, -1].reshape(32, S, -1).any(axis=(0, 2))
    assert not out.diverged.any() and has_changed.any() and (report.state_law[has_changed] > 0).all()


def test_hundred_thousand_states_stay_sparse():
    mdp = build_sparse_mdp("random", 317, 0.9)
    tracemalloc.start()
    report = diagnose_uniform_policy(mdp, critic=ac.group_features(np.arange(mdp.n_states) % 3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500e6 and "P" not in vars(mdp)
    assert set(report.reasons) == OFF_POLICY | {"mixing_time", "critical_ratio", "destination"}
    assert "100,489 x 100,489" in report.reasons["mixing_time"]
    assert "would need 100 evaluations" in report.reasons["destination"]
    assert 0.9 < report.cosine < 1


def test_large_equilibrium_is_refused_before_its_jacobian_is_computed(monkeypatch):
    monkeypatch.delattr(ac.MeanField, "jacobian")
    report = diagnose_uniform_policy(
        ac.MDP(build_sparse_mdp("random", 20, 0.9).transitions, np.ones((400, 2)), 0.9)
    )
    assert "4,800 evaluations" in report.reasons["critical_ratio"] and report.destination.settled


def test_state_names_are_escaped_in_html():
    name, example = r'<img src=x onerror="1"> $\alpha$ &amp;', examples.stay_or_go()
    mdp = ac.MDP(example.mdp.P, example.mdp.R, 0.9, [1, 0], state_names=["home", name])
    report, page, tags, texts = (
        build_validated_report(mdp, example.policy, 0, [[2], [1]]),
        HTMLParser(),
        [],
        [],
    )
    page.handle_starttag, page.handle_data = lambda tag, attributes: tags.append(tag), texts.append
    page.feed(report._repr_html_())
    assert name in report.lines[4].text and name in "".join(texts)
    assert tags.count("img") == 3 and tags.count("tr") == len(ANALYSES)
    assert all(text == "$" for text in texts if "$" in text)


def test_figure_plots_the_report_fields():
    report = build_validated_report(*examples.stay_or_go(), 0, [[2], [1]])
    angles, values, path = report.figure().axes
    assert angles.lines[1].get_xdata()[1] < 0 < angles.lines[0].get_xdata()[1]
    assert_allclose(values.collections[0].get_offsets().T, [report.values, report.critic_values])
    assert path.lines[0].get_ydata()[-1] == report.destination.J[-1]
    empty = build_validated_report(*examples.one_state(gamma=1), 0)
    assert not any(ax.axison for ax in empty.figure().axes) and empty._repr_html_().count("<img") == 3


def test_diagnose_needs_only_numpy_and_scipy():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'IPython', 'numba', 'gymnasium']));"
        "import acbook as ac; report = ac.diagnose(*ac.examples.cycling(), 0);"
        "assert 'Chapter 11' in repr(report) and 'Install matplotlib' in report._repr_html_()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_docs_list_every_line_and_field():
    text = (Path(__file__).parents[2] / "docs" / "diagnose.md").read_text("utf8")
    declared = {field.name for field in dataclasses.fields(ac.diagnose(*examples.cycling(), 0))}
    assert declared - set(FIELDS) == {"heading", "average", "lines", "reasons"}
    assert all(f"`{name}`" in text for name in FIELDS)
    assert all(f"| {title} |" in text for title, *_ in ANALYSES)
