"""A prompt's experts on the emulated GPU: the smaller cases of tools/gpu-check."""

import experts_graphs as graphs
import pytest
from host_process import EMULATED, Child
from test_experts_results import H100, find_case

from ggml_ssd.check.worker import PASSED
from ggml_ssd.ops.moe.samples import GROUPS, RAGGED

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
SAMPLES = {name: sample for samples in GROUPS.values() for name, sample in samples.items()}
IN_INT8 = (*RAGGED, *ON_BOTH_PATHS, "gate in q4_K, 1e-14 to 1e14", "only ids of -1, squared ReLU", "2 rows")
IN_INT8 += ("those counts among empty experts, alone", "q4_K", "q6_K")
NAMES = {
    "wgmma": (*RAGGED, *ON_BOTH_PATHS, "counts at the edges of tiles, gate", "130 outputs", "32 columns", "q6_K"),
    "mma": (*ON_BOTH_PATHS, "gate in mxfp4"),
    "int8": [name for name in IN_INT8 if SAMPLES[name].kind.suits_int8],
}


@pytest.mark.parametrize(("path", "name"), [(path, name) for path in NAMES for name in dict.fromkeys(NAMES[path])])
def test_against_float64(host, path, name):
    """The case fails unless the counters show each of its products on this path."""
    job, case = find_case(H100, path, next(group for group in GROUPS if name in GROUPS[group]), name)
    result = Child(host, EMULATED, GGML_SSD_SKINNY_EXPERTS="off", **job.settings)(graphs.run, case)
    assert result.status == PASSED, result.detail
