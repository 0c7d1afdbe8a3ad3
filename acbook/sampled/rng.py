"""The SplitMix64 generator, and categorical sampling, on NumPy arrays, CuPy arrays or symbolic scalars."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from acbook._arrays import get_array_module
from acbook._compiler.tracing.loops import compute_prefix_sums, reduce_sum
from acbook.models.validation import validate_seed

#: A NumPy or CuPy array with an entry for each stream, or the symbolic scalar of a single run.
Batch = Any

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
DRAW_RANGE = 2**32  # a draw is a uniform integer in [0, DRAW_RANGE)


def mix_bits(z: Batch) -> Batch:
    """Apply SplitMix64's output function. Word n of a stream is ``mix_bits(state + n * GOLDEN_GAMMA)``."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def spawn_stream_states(parents: NDArray[np.uint64], count: int) -> NDArray[np.uint64]:
    """Return the first ``count`` words of each parent's stream, along a new last axis."""
    positions = get_array_module(parents).arange(1, count + 1, dtype=np.uint64)
    return mix_bits(parents[..., None] + positions * np.uint64(GOLDEN_GAMMA))


def create_stream_states(seed: int, count: int) -> NDArray[np.uint64]:
    """Return the initial state of each stream. It depends on ``seed`` and its index, and not on ``count``."""
    root = np.random.SeedSequence(validate_seed(seed)).generate_state(1, np.uint64)
    return spawn_stream_states(root.astype(np.uint64), count)[0]


class RandomStream:
    """Yields two draws from each 64-bit word. ``state`` is uint64, and excludes a half word not yet drawn."""

    def __init__(self, state: Batch) -> None:
        self.state = state
        self._pending_draws: list[Batch] = []

    def draw_integer(self) -> Batch:
        """Return the next draw, as int64."""
        if not self._pending_draws:
            self.state = self.state + GOLDEN_GAMMA
            word = mix_bits(self.state)
            self._pending_draws = [word >> 32, word & (DRAW_RANGE - 1)]
        return self._pending_draws.pop(0).astype(np.int64)


def sample_categorical(weights: Batch, count: int, draw: Batch) -> Batch:
    """Return an index ``k < count`` with probability proportional to ``weights[k]``, which lie in [0, 1].

    The index is in range even if the weights are NaN.
    """
    if count == 1:
        return 0
    cumulative = compute_prefix_sums(count, weights)
    threshold = draw * (1 / DRAW_RANGE) * cumulative[count - 1]
    return reduce_sum(count - 1, lambda k: (threshold >= cumulative[k]).astype(np.int64))
