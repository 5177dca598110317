"""A prompt's experts on the emulated GPU: the smaller cases of tools/gpu-check."""

from dataclasses import replace
from functools import partial

import experts_graphs as graphs
import pytest
from host_process import EMULATED, Child

from ggml_ssd.check.jobs import Case
from ggml_ssd.check.worker import PASSED
from ggml_ssd.ops.experts.check import SETTINGS, run_sample
from ggml_ssd.ops.experts.samples import FORMS, NEAR_MISSES, RAGGED, ROUTINGS

SAMPLES = RAGGED | FORMS | NEAR_MISSES | ROUTINGS
ON_BOTH_PATHS = (
    *(f"{name} among garbage" for name in ("q5_0", "q6_K", "iq2_xs", "f8_e4m3")),
    "squared ReLU with both",
    "merged gate with both",
    "gate in q4_K",
    "squared ReLU in bf16",
    "an input for each slot of a block",
    "the squares are read",
    "ids out of range, gate",
    "counts at the edges of tiles, alone",
)


@pytest.mark.parametrize(
    ("path", "name"),
    [*(("wgmma", name) for name in dict.fromkeys([*RAGGED, *ON_BOTH_PATHS])), *(("mma", n) for n in ON_BOTH_PATHS)],
)
def test_against_float64(host, path, name):
    """The case fails unless the counters show each of its products on this path."""
    case = Case(name, partial(run_sample, replace(SAMPLES[name], beside_stock=False), path))
    result = Child(host, EMULATED, GGML_SSD_EXPERTS=SETTINGS[path], GGML_SSD_SKINNY_EXPERTS="off")(graphs.run, case)
    assert result.status == PASSED, result.detail
