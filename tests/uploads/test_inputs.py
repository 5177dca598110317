"""The scheduler's small inputs are staged, and queued with their graph. Nothing else may see a difference."""

import pytest


def _settled(n_staged=1, n_copy=1):
    return {"staged": n_staged, "settled_copies": n_copy}


def _queued(n_graph):
    return {"staged": 2 * n_graph, "skipped_waits": n_graph, "queued_copies": n_graph}


# For each way of input_probe.h: the first, second and last value that it sees, and what it adds to the counters.
WAYS = {
    "graph": ([12, 12, 12], _queued(1)),
    "two-graphs": ([13, 13, 13], _queued(2)),
    "callback": ([2, 2, 2], _settled(2) | {"skipped_waits": 1}),
    "read": ([2, 2, 2], _settled()),
    "async-read": ([2, 2, 2], _settled()),
    "thread": ([2, 2, 2], _settled()),
    "copy": ([2, 2, 2], _settled()),
    "other-backend": ([12, 12, 12], _settled()),
    "write": ([2, 9, 2], _settled()),
    "async-write": ([2, 9, 2], _settled()),
    "rewrite": ([4, 4, 4], _settled(2, 2)),
    "memset": ([0, 2, 2], _settled()),
    "clear": ([0, 0, 0], _settled()),
    "busy": ([7, 7, 7], {}),
    "free-backend": ([2, 2, 2], _settled()),
    "free-buffer": ([6, 6, 6], _settled()),
}
UNSTAGED = {way: (seen, {}) for way, (seen, _) in WAYS.items()}
LAZY = "lazy-copies,lazy-graphs"


def probe_each_way(machine, fault=LAZY, **settings):
    with machine.start(fault=fault, **settings) as session:
        return {way: (session.ask("probe", way, 5), session.counts("inputs")) for way in WAYS}, session.warnings()


def test_each_way_to_a_staged_input(machine):
    assert probe_each_way(machine) == (WAYS, [])


@pytest.mark.parametrize("way", ["graph", "two-graphs", "callback", "read", "copy", "write", "clear", "free-buffer"])
def test_each_way_to_a_large_input(machine, way):
    with machine.start(fault=LAZY) as session:
        assert session.ask("probe", way, 1 << 20) == WAYS[way][0]
        assert session.counts("inputs")["queued_copies"] == WAYS[way][1]["staged"]


def test_each_way_in_older_hosts(posed_in, conda_host):
    assert probe_each_way(posed_in(conda_host)) == (WAYS, [])


def test_the_setting_leaves_them_to_the_host(machine):
    assert probe_each_way(machine, stage_inputs=0) == (UNSTAGED, [])


def test_a_host_whose_copies_would_miss_them_fails_the_self_check(posed):
    found, (warning,) = probe_each_way(posed, LAZY + ",direct-copies")
    assert found == UNSTAGED
    assert warning.endswith("a staged value was not seen; it copies them itself")


def compare(machine, play, **settings):
    """Plays with the host's copies and with ours, and requires the same results. Returns the counters."""
    with machine.start(stage_inputs=0, **settings) as session:
        expected = play(session)
    with machine.start(fault="lazy-copies", **settings) as session:
        assert play(session) == expected
        assert session.warnings() == []
        return session.counts("inputs")


def generation(model, n_prompt=40, **placement):
    def play(session):
        session.load(model.path, **placement)
        session.open(256)
        return session.run(n_prompt, 10)

    return play


@pytest.mark.parametrize("name", ["hybrid", "dense"])
def test_a_token_waits_only_before_its_first_input(machine, model_of, name):
    """The embeddings of the dense one come as a result of the CPU's, and not as an input."""
    counts = compare(machine, generation(model_of(name)))
    assert counts["staged"] == 7 * 10
    assert counts["skipped_waits"] >= 6 * 10
    assert counts["settled_copies"] == 0


def test_generation_in_older_hosts(posed_in, conda_host, model_of):
    counts = compare(posed_in(conda_host), generation(model_of("dense")))
    assert counts["staged"] >= counts["skipped_waits"] / 2 >= 2 * 10
    assert counts["settled_copies"] == 0


def test_large_inputs_among_small_ones(machine, model_of):
    """The mask and the embeddings of 256 tokens are queued from the host's memory, which it writes again at once."""
    counts = compare(machine, generation(model_of("dense"), 3 * 256))
    assert counts["staged"] == 6 + 7 + 7 * 10  # none for the first graph, and the second has no outputs to choose
    assert counts["settled_copies"] == 0


@pytest.mark.parametrize("placement", [{"n_gpu_layer": 2}, {"on_cpu": r"_exps\.weight"}], ids=["layers", "experts"])
def test_with_weights_on_the_cpu(machine, model_of, placement):
    assert compare(machine, generation(model_of("moe"), 300, **placement))["staged"] >= 5 * 10


def test_two_devices(machine, model_of):
    """Real cards are then a pipeline, whose inputs stay with the host. Weights on the CPU turn that off."""
    compare(machine, generation(model_of("dense"), 600), n_card=2)
    assert compare(machine, generation(model_of("dense"), 600, n_gpu_layer=6), n_card=2)["queued_copies"] >= 2 * 10


def test_contexts_on_three_threads(machine, model_of):
    def play(session):
        session.load(model_of("dense").path)
        for context in range(3):
            session.open(64, context=context)
        return [run["hash"] for run in session.ask("run", 3, 0, 8, 100, 1, 20, 100, 2, 70, 100)]

    assert compare(machine, play)["staged"] > 0


def test_large_inputs_while_another_thread_uploads(machine, model_of):
    """Uploads call the backend while they hold their own lock, and a queued input passes through their hook."""

    def play(session):
        session.load(model_of("moe").path, r"_exps\.weight")
        session.load(model_of("dense").path, model=1)
        session.open(32)
        session.open(160, context=1, model=1)
        return [run["hash"] for _ in range(4) for run in session.ask("run", 2, 0, 512, 0, 1, 960, 0)]

    assert compare(machine, play, uploads="staged", prefetch_mib=0)["queued_copies"] > 0
