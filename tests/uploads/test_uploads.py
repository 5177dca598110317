"""A host's own scheduler uploads part of a small model. Logits must be bit for bit those with uploads off."""

import shutil
import time
from dataclasses import replace

import pytest
from gguf import GGUFReader
from small_models import write_lora

EXPERTS, FFNS = r"_exps\.weight", r"ffn_(up|down|gate)\."
PASS_BYTES = 9 * 512 * 1024  # of the model "moe": three tensors in each layer but the last
PLACEMENTS = {
    "experts": ("moe", {"on_cpu": EXPERTS}),
    "ffns": ("dense", {"on_cpu": FFNS}),
    "layers": ("dense", {"n_gpu_layer": 2}),
    "hybrid layers": ("hybrid", {"n_gpu_layer": 2}),
}


def prompts(model, *lengths, n_ubatch=128, context=None, **placement):
    def play(session):
        session.load(model.path, **({"on_cpu": EXPERTS} | placement))
        session.open(n_ubatch, **(context or {}))
        hashes = [session.run(length) for length in lengths]
        session.unload()
        return hashes

    return play


def edited(model, path, suffix="up_exps.weight", change=lambda values: -values):
    """A copy of the model, in which the tensors with that suffix have other values."""
    reader = GGUFReader(shutil.copy(model.path, path), "r+")
    for tensor in reader.tensors:
        if tensor.name.endswith(suffix):
            tensor.data[:] = change(tensor.data)
    reader.data.flush()
    return replace(model, path=path)


def assert_pinned_and_prefetched(counts, warnings):
    assert warnings == []
    assert counts["staged_bytes"] > 0
    assert counts["pinned_bytes"] > counts["staged_bytes"] / 2
    assert counts["prefetch_hit_bytes"] > 0.6 * counts["prefetched_bytes"] > 0
    assert counts["unregistered_bytes"] == counts["registered_bytes"] > 0


@pytest.mark.parametrize("window_mib", [1, 2048])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_weights_are_staged_then_pinned_and_fetched_ahead(machine, model_of, placement, window_mib):
    name, flags = PLACEMENTS[placement]
    counts, warnings = machine.compare(prompts(model_of(name), 504, 504, **flags), prefetch_mib=window_mib)
    assert_pinned_and_prefetched(counts, warnings)
    assert (counts["passes"], counts["windows"]) == (8, 2)  # generation closes each window


@pytest.mark.parametrize("placement", ["experts", "layers"])
def test_in_older_hosts(posed_in, conda_host, model_of, placement):
    name, flags = PLACEMENTS[placement]
    assert_pinned_and_prefetched(*posed_in(conda_host).compare(prompts(model_of(name), 504, 504, **flags)))


def test_a_prompt_that_ends_in_a_part_of_a_ubatch_fetches_only_what_it_uses(posed, model_of):
    counts, _ = posed.compare(prompts(model_of("moe"), 128 + 128 + 100))
    assert counts["prefetched_bytes"] == counts["prefetch_hit_bytes"] == 3 * PASS_BYTES
    assert counts["staged_bytes"] + counts["pinned_bytes"] == 3 * PASS_BYTES


def test_a_full_ubatch_starts_on_the_next_unless_the_weights_are_writable(posed, model_of):
    mapped, _ = posed.compare(prompts(model_of("moe"), 128))
    assert (mapped["prefetch_hit_bytes"], mapped["registered_bytes"]) == (PASS_BYTES, 0)
    assert PASS_BYTES < mapped["prefetched_bytes"] <= 2 * PASS_BYTES
    writable, _ = posed.compare(prompts(model_of("moe"), 384, maps=False))
    assert writable["prefetched_bytes"] == writable["prefetch_hit_bytes"] == writable["staged_bytes"] == 3 * PASS_BYTES


@pytest.mark.parametrize(("maps", "n_early"), [(True, 2), (False, 0)])
def test_later_prompts_fetch_while_the_host_fills_its_inputs(machine, model_of, maps, n_early):
    counts, _ = machine.compare(prompts(model_of("moe"), 100, 100, 90, maps=maps))
    assert (counts["early_starts"], counts["prefetch_hit_bytes"]) == (n_early, 3 * PASS_BYTES)


def test_a_short_prompt_gets_only_the_experts_that_it_uses(machine, model_of):
    counts, _ = machine.compare(prompts(model_of("sparse"), 32))
    assert 0 < counts["staged_bytes"] <= 9 * 32 * (128 * 32 * 4 + 512)
    assert counts["prefetched_bytes"] == counts["windows"] == counts["registered_bytes"] == 0


def test_a_short_prompt_does_not_pay_for_pinning_all_that_a_long_one_staged(posed, model_of):
    short, _ = posed.compare(prompts(model_of("sparse"), 512, 100, n_ubatch=512))
    long, _ = posed.compare(prompts(model_of("sparse"), 512, 512, n_ubatch=512))
    assert 0 < short["registered_bytes"] < long["registered_bytes"] / 2


def test_generation_starts_nothing(machine, model_of):
    assert machine.compare(prompts(model_of("moe"), 31)) == ({}, [])


@pytest.mark.parametrize("window_mib", [1, 2048])
def test_experts_that_went_unused_are_not_fetched_again(machine, model_of, tmp_path, window_mib):
    """The router never chooses four of the eight, so the host asks for three ranges of each tensor."""
    shunned = [100, 0, 100, 100, 0, 0, 100, 0]
    model = edited(model_of("moe"), tmp_path / "skewed.gguf", "ffn_gate_inp.bias", lambda bias: bias - shunned)
    counts, _ = machine.compare(prompts(model, 100, 100, 100), prefetch_mib=window_mib)
    assert counts["prefetch_hit_bytes"] == PASS_BYTES // 2 + 9 * 2 * 512  # the host pads all ranges but the last
    assert counts["prefetch_hit_bytes"] < counts["prefetched_bytes"] <= PASS_BYTES
    assert (counts["passes"], counts["windows"]) == (3, 1)


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"uploads": "auto"}, {"host_bytes"}),  # the model is too small
        ({"uploads": "staged", "prefetch_mib": 0}, {"staged_bytes"}),
        ({"uploads": "staged"}, {"staged_bytes", "prefetched_bytes"}),
        ({"prefetch_mib": 0}, {"staged_bytes", "pinned_bytes"}),
    ],
)
def test_the_settings(machine, model_of, settings, found):
    counts, warnings = machine.compare(prompts(model_of("moe"), 384), **settings)
    assert (counts.keys() & {"host_bytes", "staged_bytes", "pinned_bytes", "prefetched_bytes"}, warnings) == (found, [])


@pytest.mark.parametrize(("total_kib", "key"), [(64 << 20, "staged_bytes"), (3 << 10, "host_bytes")])
def test_nothing_is_pinned_without_memory_to_spare(posed, model_of, total_kib, key):
    posed.set_memory(available_kib=1 << 10, total_kib=total_kib)
    counts, _ = posed.compare(prompts(model_of("moe"), 356))
    assert (counts[key], counts["registered_bytes"]) == (3 * PASS_BYTES, 0)


def test_weights_are_unpinned_when_memory_runs_short(posed, model_of):
    with posed.start() as session:
        session.load(model_of("moe").path, EXPERTS)
        session.open(128)
        expected, pinned = session.run(384), session.counts()["registered_bytes"]
        posed.set_memory(available_kib=1 << 20)
        time.sleep(1)  # for which a reading lasts
        assert session.run(384) == expected
        counts = session.counts()
        assert counts["unregistered_bytes"] == pinned
        assert session.run(384) == expected
        counts = session.counts()
        assert counts["pinned_bytes"] == 0
        assert pinned >= PASS_BYTES


def test_twenty_loads_of_two_models_at_one_address(machine, model_of, tmp_path):
    paths = [model_of("moe").path, edited(model_of("moe"), tmp_path / "other.gguf").path]

    def play(session):
        hashes = []
        for path in paths * 10:
            session.load(path, EXPERTS)
            session.open(64)
            hashes.append(session.run(128, n_generated=0))  # which leaves the next pass fetched
            session.unload()
        assert len(set(hashes)) == 2
        return hashes

    counts, warnings = machine.compare(play)
    assert counts["unregistered_bytes"] == counts["registered_bytes"] >= 20 * PASS_BYTES
    assert warnings == []


@pytest.mark.parametrize("maps_again", [False, True])
def test_a_file_that_is_written_again_while_it_is_mapped(machine, model_of, tmp_path, maps_again):
    """`cp` truncates it, which leaves the pinned pages behind."""
    original, path = model_of("moe").path, tmp_path / "model.gguf"
    other = edited(model_of("moe"), tmp_path / "other.gguf").path

    def play(session):
        session.load(shutil.copyfile(original, path), EXPERTS)
        session.open(128)
        before = session.run(384, n_generated=0)
        shutil.copyfile(other, path)
        if maps_again:
            session.load(path, EXPERTS, model=1)
            session.open(128, context=1, model=1)
        after = [session.run(384, n_generated=0, context=context) for context in (int(maps_again), 0)]
        assert after[0] == after[1] != before
        return before, after

    counts, warnings = machine.compare(play)
    assert counts["registered_bytes"] > counts["unregistered_bytes"] >= PASS_BYTES
    assert warnings == []


def test_a_lora(machine, model_of, tmp_path):
    model = model_of("dense")
    lora = write_lora(model.spec, tmp_path / "lora.gguf", roles=("ffn_up.weight", "ffn_down.weight"))
    assert_pinned_and_prefetched(*machine.compare(prompts(model, 504, 504, on_cpu=FFNS, context={"lora": lora})))


@pytest.mark.parametrize("placement", ["experts", "layers"])
def test_under_a_callback(machine, model_of, placement):
    """It has the scheduler compute each split in several parts."""
    name, flags = PLACEMENTS[placement]
    play = prompts(model_of(name), 504, 504, context={"cut": True}, **flags)
    assert_pinned_and_prefetched(*machine.compare(play, prefetch_mib=1))


def test_two_contexts_at_once_while_another_model_comes_and_goes(machine, model_of):
    def play(session):
        session.load(model_of("moe").path, EXPERTS)
        for context in (0, 1):
            session.open(128, context=context)
        hashes = []
        for _ in range(3):
            session.load(model_of("dense").path, FFNS, model=1)
            session.open(64, context=2, model=1)
            hashes += [run["hash"] for run in session.ask("run", 3, 0, 384, 0, 1, 300, 2, 2, 192, 0)]
            session.ask("close", 2)
            session.ask("unload", 1)
        session.ask("close", 1)
        session.unload()
        return hashes

    counts, warnings = machine.compare(play, prefetch_mib=2)
    assert_pinned_and_prefetched(counts, warnings)


def test_two_devices(machine, model_of):
    def play(session):
        hashes = prompts(model_of("moe"), 504, 504)(session)
        assert "CUDA1 model buffer size" in session.log()
        return hashes

    assert_pinned_and_prefetched(*machine.compare(play, n_card=2))


def test_the_hosts_cache_of_experts_fills_from_pinned_memory(machine, model_of):
    of_generation = []

    def play(session):
        session.load(model_of("moe").path, EXPERTS)
        session.open(128, cache_mib=2)
        hashes = [session.run(4, n_generated=40)]
        of_generation.append(session.counts())
        return [*hashes, session.run(384, n_generated=4)]

    counts, warnings = machine.compare(play)
    assert of_generation[-1].keys() >= {"pinned_bytes", "registered_bytes"}
    assert counts["prefetch_hit_bytes"] > 0
    assert warnings == []


def test_a_card_with_128_mib_free(posed, model_of):
    """It is not a real one, which other tests share."""

    def play(session):
        session.load(model_of("moe").path, EXPERTS)
        session.open(128)
        session.run(100)  # the host and the rules get their memory
        session.ask("leave", 128)
        session.counts()
        return session.run(384)

    counts, warnings = posed.compare(play, card_mib=512)
    assert counts["staged_bytes"] == 3 * PASS_BYTES
    assert counts["windows"] == counts["registered_bytes"] == 0
    assert warnings == []


@pytest.fixture
def tight(posed, model_of):
    """A session whose window has taken the last of the card but its margin, once the host has had what it needs."""
    with posed.start(card_mib=600, fault="hungry") as session:
        session.load(model_of("moe").path, EXPERTS)
        session.open(512)
        session.open(512, context=1)
        session.ask("leave", 100 + 256 + 10)
        session.run(100, n_generated=0)
        assert not session.counts()["windows"]
        session.run(100, n_generated=0)
        assert (session.counts()["windows"], session.free_mib()) == (1, 257)
        yield session


def test_a_window_gives_way_to_an_allocation(tight):
    assert tight.ask("take", 266)
    assert not tight.ask("take", 267)


@pytest.mark.parametrize(("context", "n_token"), [(0, 366), (1, 266)], ids=["a larger batch", "another context"])
def test_a_window_gives_way_to_a_graph_that_may_need_it(tight, context, n_token):
    tight.run(n_token, n_generated=0, context=context)
    assert tight.free_mib() == 0


def test_generation_gets_the_window_back(tight):
    tight.run(100, n_generated=1)
    assert tight.free_mib() == 266


@pytest.mark.parametrize("window_mib", [0, 1])
@pytest.mark.parametrize("fault", ["no-ring", "bus-1", "bus-5", "bus-14", "bus-24", "bus-25"])
def test_after_a_failure_the_host_makes_the_copies(posed, model_of, fault, window_mib):
    counts, warnings = posed.compare(prompts(model_of("moe"), 384, 128), fault=fault, prefetch_mib=window_mib)
    assert warnings == ["a planted fault, so the host uploads weights itself"]
    assert counts["host_bytes"] + counts["pinned_bytes"] >= PASS_BYTES


@pytest.mark.parametrize(
    ("fault", "warning", "missing"),
    [
        ("no-pinning", "so the weights on the CPU are staged", "pinned_bytes"),
        ("no-window", "so weights are not fetched ahead", "prefetched_bytes"),
    ],
)
def test_a_refusal_costs_only_its_own_part(posed, model_of, fault, warning, missing):
    counts, warnings = posed.compare(prompts(model_of("moe"), 356), fault=fault)
    assert warnings == [f"a planted fault, {warning}"]
    assert (counts["staged_bytes"] + counts["pinned_bytes"], counts[missing]) == (3 * PASS_BYTES, 0)
