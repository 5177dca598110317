"""An id, a boundary or a snapshot that is past the end is refused, on each device, before anything is written."""

from dataclasses import replace

import numpy as np
import pytest
from scan_harness import small

from ggml_ssd import scan
from ggml_ssd.interop.frameworks import NumPy, framework_for
from ggml_ssd.ops import ArgumentError
from ggml_ssd.ops.mamba2.problems import draw

DENSE = draw(small(20, n_seq=2), ids=(1, 0), n_slot=2)
RAGGED = draw(small(0), lengths=(3, 17))
WRONG = {
    "ids: 2 is past the state's 2 rows": replace(DENSE, ids=np.int32([0, 2])),
    "ids: 2147483647 is past": replace(RAGGED, ids=np.int32([2**31 - 1, 0])),
    "cu_seqlens: .*within the 20 tokens, but has 3 and then 21": replace(RAGGED, cu_seqlens=np.int32([0, 3, 21])),
    "cu_seqlens: .*has -1 and then 3": replace(RAGGED, cu_seqlens=np.int32([-1, 3, 20])),
    "cu_seqlens: .*has 9 and then 3": replace(RAGGED, cu_seqlens=np.int32([9, 3, 20])),
    "n_snapshot: 21 is more than the 20 tokens": replace(DENSE, n_snapshot=21),
    "n_snapshot: 4 is more than the 3 tokens of sequence 0": replace(RAGGED, n_snapshot=4),
    "A: has a positive entry": replace(DENSE, A=-DENSE.A),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def framework(request):
    return framework_for(request.param)


@pytest.mark.parametrize("message", WRONG)
def test_it_is_refused(framework, message):
    out = framework.upload(np.full_like(WRONG[message].x, 7))
    with pytest.raises(ArgumentError, match=f"^{message}"):
        scan(**WRONG[message].arguments(framework.upload), out=out)
    assert (framework.download(out) == 7).all()


def test_a_negative_id_is_a_fresh_state(framework):
    fresh = scan(**replace(DENSE, ids=np.int32([-1, -9])).arguments(framework.upload))
    wanted = scan(**replace(DENSE, ids=None, state=None).arguments(framework.upload))
    assert np.array_equal(framework.download(fresh.y), framework.download(wanted.y))


def test_a_result_checks_what_its_arrays_now_hold(framework):
    arguments = DENSE.arguments(framework.upload)
    result = scan(**arguments)
    result.check()
    arguments["ids"][...] = framework.upload(np.int32([0, 5]))
    with pytest.raises(ArgumentError, match=r"^ids: 5 is past"):
        result.check()


def test_a_state_without_rows():
    with pytest.raises(ArgumentError, match=r"^state: expected at least 1 row"):
        scan(**replace(DENSE, state=DENSE.state[:0]).arguments(NumPy().upload))
