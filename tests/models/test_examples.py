"""The generated example models, against published values and enumeration."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import acbook as ac
from acbook import examples


@pytest.mark.parametrize("critic_trace", [0, 0.4, 1])
def test_boyan_chain_has_its_published_values_and_weights(critic_trace):
    problem, phi = (*examples.boyan_chain(), np.zeros(13)), examples.BOYAN_FEATURES
    assert_allclose(ac.evaluate(*problem).v, -2 * np.arange(13))
    assert problem[0].start[12] == 1
    assert_array_equal(
        phi[[12, 11, 6, 1]], [[1, 0, 0, 0], [0.75, 0.25, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0.25, 0.75]]
    )
    assert_allclose(
        ac.td_fixed_point(*problem, phi, critic_trace=critic_trace), [-24, -16, -8, 0], atol=1e-10
    )


@pytest.mark.parametrize("branching", [1, 3, 7])
def test_garnet_has_the_given_branching_factor_and_depends_on_its_seed(branching):
    first, same, other = (examples.garnet(7, 2, branching, seed=seed).mdp for seed in (1, 1, 2))
    assert_array_equal((first.P > 0).sum(axis=-1), np.full((7, 2), branching))
    assert_array_equal(first.P, same.P)
    assert_array_equal(first.R, same.R)
    assert (first.R != other.R).all()


def test_token_tree_succeeds_as_often_as_random_tokens_sum_to_the_prompt():
    mdp, policy = examples.token_tree()
    assert mdp.state_names[:4] == ("0:", "1:", "0: 0", "0: 1")
    assert_allclose(ac.evaluate(mdp, policy, np.zeros(policy.n_params)).v[:2], [1 / 8, 3 / 8])


def test_token_tree_with_a_stop_token_matches_an_enumeration_of_responses():
    def compute_reward(prompt, tokens):
        return prompt + len(tokens) * tokens[0]

    mdp, policy = examples.token_tree(2, 3, 3, compute_reward, stop_token=2, start=[0.25, 0.75])
    expected = 0
    for prompt, tokens in itertools.product(range(2), itertools.product(range(3), repeat=3)):
        response = tokens[: tokens.index(2) + 1] if 2 in tokens else tokens
        expected += [0.25, 0.75][prompt] / 27 * compute_reward(prompt, response)
    assert mdp.n_states == 2 * (1 + 2 + 4) + 1
    assert_allclose(ac.evaluate(mdp, policy, np.zeros(policy.n_params)).J, expected)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (examples.garnet, {"n_states": 3, "branching": 4}, "branching must be"),
        (examples.garnet, {"n_states": 10**9}, "GiB of memory"),
        (examples.token_tree, {"n_tokens": 50_000, "length": 1000}, "GiB of memory"),
        (examples.token_tree, {"stop_token": 2}, "stop_token must be"),
        (examples.token_tree, {"start": [1]}, "start must have shape"),
    ],
)
def test_invalid_sizes_are_refused(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)
