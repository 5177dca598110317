"""When something fails, the host gets stock's result or an error, and the next graph is whole again."""

import core_graphs as graphs
import pytest
from host_process import CPU, EMULATED, Child

AFTER_THE_REFUSAL = [0, 0, graphs.REFUSAL_SECONDS + 0.1]
NO_SCRATCH = "there is no memory for scratch"


def emulated(host, fault):
    return Child(host, EMULATED, GGML_SSD_DECODE_ATTENTION="on", GGML_SSD_FAULT=fault)


def faulty(host, faulty_library, fault=""):
    return Child(host, CPU, GGML_SSD_LIBRARY=str(faulty_library), GGML_SSD_FAULT=fault)


def test_a_failed_capture_is_not_replayed(host):
    assert emulated(host, "capture")(graphs.attention_runs, [0] * 6) == ["taken", "failed", *["taken"] * 4]


def test_a_failed_step_at_a_cut_hands_back(host):
    assert emulated(host, "no-cue,launch")(graphs.attention_runs, [0] * 3) == ["failed", "taken", "taken"]


@pytest.mark.parametrize("conda_host", [7700], indirect=True)
def test_cuts_leave_a_host_with_one_graph_capturing(conda_host):
    assert emulated(conda_host, "no-cue,one-graph")(graphs.attention_runs, [0] * 2, n_layer=6) == ["taken"] * 2


@pytest.mark.parametrize("faults", ["reads-past", "reads-past,no-cue"], ids=["waypoints", "cuts"])
def test_the_host_may_read_past_a_parts_last_node(host, faults):
    assert emulated(host, faults)(graphs.attention_runs, [0] * 2, n_layer=3) == ["taken"] * 2


def test_a_host_without_events_is_told_why(host):
    (reason,) = emulated(host, "no-events")(graphs.attention_runs, [0])
    assert "GGML_CUDA_NO_PEER_COPY" in reason


def test_the_host_says_what_memory_is_free(host):
    first, _, last = emulated(host, "full")(graphs.attention_runs, AFTER_THE_REFUSAL)
    assert (first, last) == (NO_SCRATCH, "taken")


def test_refused_scratch_is_asked_for_again(host, faulty_library):
    first, _, last = faulty(host, faulty_library, "full")(graphs.mixer_runs, AFTER_THE_REFUSAL, "mixer")
    assert (first != "taken", last) == (True, "taken")


def test_no_failed_allocation_reaches_the_host(host, faulty_library):
    faults = faulty(host, faulty_library)(graphs.short_of_memory)
    assert len(faults) > 20
    assert not any(faults)


def test_a_host_without_an_op_loses_only_the_rule_that_needs_it(host, faulty_library):
    child = faulty(host, faulty_library, "missing-op")
    assert [child(graphs.mixer_runs, [0], rule) for rule in ("scan", "mixer")] == [["taken"], [""]]
