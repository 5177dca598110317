"""Seeded random shapes, batches, views and magnitudes, all at once."""

import numpy as np
import pytest
from scan_harness import Placement, exact

from ggml_ssd.ops import Shape
from ggml_ssd.ops.mamba2.problems import ROW_INPUTS, Ranges, draw


def random_case(seed, any_size, d_states):
    """The bounds are on a mean, so no case is so small that a few roundings would decide it."""
    rng = np.random.default_rng(seed)

    def whole(low, high):
        return int(rng.integers(low, high + 1))

    def magnitude(low, high):
        return float(10 ** rng.uniform(low, high))

    n_group, n_seq = whole(1, 3), whole(1, 3)
    tiled, odd = (16 * whole(1, 8), d_states[whole(0, 3) % len(d_states)]), (whole(12, 100), whole(12, 150))
    head_dim, d_state = odd if any_size and seed % 2 else tiled
    shape = Shape(n_group * whole(2, 3), head_dim, n_group, d_state, whole(65, 300), n_seq, max(1, whole(-3, 4)))
    rate, dt_low, x, B = magnitude(-3, 4), rng.uniform(-16, 2), magnitude(-7, 7), magnitude(-4, 4)
    ranges = Ranges(
        A=(-rate, -rate * magnitude(-2, 0)),
        dt=(dt_low, dt_low + rng.uniform(0, 25)),
        x=x,
        B=B,
        C=magnitude(-4, 4),
        state=x * B * magnitude(-4, 3),
    )
    lengths = (
        [shape.n_token] + [whole(shape.n_snapshot * (shape.n_snapshot > 1), 200) for _ in range(n_seq - 1)]
        if whole(0, 2) == 0
        else None
    )
    ids = [whole(-1, 3) for _ in range(n_seq)]
    placements = {name: Placement(whole(0, 4), whole(0, 4), whole(0, 4)) for name in (*ROW_INPUTS, "out")}
    return draw(shape, ranges, seed=seed, lengths=lengths, ids=ids, n_slot=4), ranges, placements if whole(0, 1) else {}


@pytest.mark.parametrize("seed", range(40))
def test_random_case(runner, seed):
    problem, ranges, placements = random_case(seed, runner.path != "fused", runner.tiled_d_states)
    A, dt = (f"[{low:.2g}, {high:.2g}]" for low, high in (ranges.A, ranges.dt))
    note = f" | {tuple(vars(problem.shape).values())} A {A} dt {dt} x {ranges.x:.0e} state {ranges.state:.0e}"
    runner.compare(runner.run(problem, placements=placements), exact(problem), note=note)
