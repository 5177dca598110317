"""`ggml-ssd bench --experts`."""

import pytest
from benchmarks import table_of

from ggml_ssd.bench.runner import Cell
from ggml_ssd.ops.moe.problems import ROUTINGS
from ggml_ssd.ops.moe.spec import ExpertsSpec
from ggml_ssd.spec import Row
from ssd_gguf.synth.presets import PRESETS

ON_CPU = ("bench", "--experts", "--device", "cpu", "--threads", 1, "--samples", 1)


def test_each_routing_on_the_cpu(command, host):
    flags = ("--shapes", "8x2x256x128", "--routing", *ROUTINGS, "--columns", "stock", "host", "torch", "floor")
    rows = command(*ON_CPU, "--host", host.bin_dir, *flags, "--tflops", 1000, "--json").json()["rows"]
    assert tuple(row["routing"] for row in rows) == ("even", "skewed", "one")
    for row in rows:
        stock, ours, peer, _ = row["cells"].values()
        assert 0 < stock["nmse"] < 1e-3
        assert 0 < peer["nmse"] < 1e-3
        assert (ours["us"], ours["failed"], "declined" in ours["detail"]) == (None, False, True)
        assert row["flops"] == 2 * 2 * 256 * 128 * 2 * 16
    even, _, one = (row["cells"]["floor"]["us"] for row in rows)
    assert even / one == pytest.approx(8 / 2)  # the experts that are read


@pytest.mark.parametrize("name", ExpertsSpec.models)
def test_the_shapes_are_the_presets(name):
    spec = PRESETS[name].spec
    experts = spec.experts
    assert ExpertsSpec.models[name] == (experts.n_expert, experts.n_used, experts.n_latent or spec.n_embd, experts.n_ff)


def test_the_table():
    row = Row("small", {"type": "bf16", "routing": "even"}, 512)
    cells = {"stock": Cell(us=300.0), "host": Cell(us=100.0), "mma": Cell(detail="it is wrong", failed=True)}
    table = table_of("experts", [(row, cells | {"floor": Cell(us=50.0, detail="its bytes")})])
    assert table.rows == [["small", "bf16", "even", "512", "300", "100 (3.0x)", "FAILED", "50.0"]]
    assert table.below == [
        "The floor is its bytes.",
        "mma, for small, type bf16, routing even, 512 tokens: it is wrong",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--shapes", "nano-9b"), "EXPERTSxUSEDxINPUTSxWIDTH"),
        (("--shapes", "4x5x64x64"), "at most 4 experts"),
        (("--types", "q4_k"), "q4_K needs columns in multiples of 256"),
        (("--tokens", 10**6), "too large"),
        (("--columns", "fused"), "no column 'fused' for experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments(command, arguments, cause):
    command(*ON_CPU, *arguments).assert_error(cause)


@pytest.mark.gpu
def test_our_columns(command, host):
    flags = ("--shapes", "16x4x512x256", "--tokens", 100, "--columns", "stock", "host", "mma", "--samples", 1)
    (row,) = command("bench", "--experts", "--host", host.bin_dir, *flags, "--json").json()["rows"]
    stock, ours, mma = row["cells"].values()
    assert (ours["detail"] in ("wgmma", "mma"), mma["detail"]) == (True, "mma")
    assert max(ours["nmse"], mma["nmse"]) <= stock["nmse"]
