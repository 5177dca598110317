"""Every rule and plan, on the graphs that llama.cpp builds for each preset, for a card of each generation."""

import functools
import json
import subprocess
from pathlib import Path

import pytest
from hollow_models import write_hollow
from llama_script import Script
from small_models import SmallModel

from ggml_ssd import cli, library
from ggml_ssd.explain import CARDS, explain
from ggml_ssd.hosts import cache
from ggml_ssd.hosts.probe import probe
from ggml_ssd.spec.jobs import Card
from ggml_ssd.tune import record
from ggml_ssd.tune.cards import HostCard
from ssd_gguf.layout import tensors_of
from ssd_gguf.spec import ATTENTION, DELTA, MAMBA, PARALLEL, SPARSE
from ssd_gguf.synth.presets import PRESETS

RECORDS = Path(__file__).with_name("records")  # as earlier versions wrote them
GENERATIONS = {"turing": "t4", "ampere": "rtx-3090", "ada": "rtx-4090", "hopper": "h100", "blackwell": "rtx-5090"}
ONE_UBATCH_AND_A_DECODE = ("-p", 0, "-n", 1, "-d", 2048, "-ub", 2048)
FEW_TOKENS = ("SHORT_MIXER", "ROUTER", "SKINNY", "SKINNY_EXPERTS")

SHORT = "its sequences are no longer than GGML_SSD_MIN_TOKENS"
NOT_TUNED = "it is not known to be faster on this card: run `ggml-ssd tune`"
SMALL = "the host is faster for so small a product"
NO_GAIN = "`ggml-ssd tune` found no gain at this size on this card"
WRONG = "`ggml-ssd tune` found its results wrong on this card"
UNPAID = "it would save less than a waypoint costs"
NO_KERNEL = "there is no kernel for its type of weights"

# In a ubatch of 2048 tokens: the products that Hopper takes on wgmma, those on cuBLAS (Q6_K), those too small to take,
# and the routers, which are F32, as is an indexer's product where it is not taken.
# A last layer with attention computes only one token after it.
PRODUCTS = {
    "nano-9b": (120, 0, 0, 0),
    "nano-4b": (83, 9, 0, 0),
    "nano-30b": (104, 0, 12, 23),
    "super-120b": (236, 20, 16, 40),
    "super-small": (60, 4, 4, 10),
    "mamba2-130m": (24, 0, 24, 0),
    "mamba2-2.7b": (128, 0, 0, 0),
    "codestral-7b": (128, 0, 0, 0),
    "granite-h-small": (186, 19, 0, 39),
    "falcon-h1-7b": (284, 21, 88, 0),
    "llama-8b": (206, 15, 0, 0),
    "minimax-m3-small": (50, 1, 160, 22),
    "tiny": (0, 0, 14, 0),
}
# Of the small ones, those that Hopper takes with the product before them.
JOINED = {"nano-30b": 12, "super-small": 4, "super-120b": 16, "falcon-h1-7b": 88, "minimax-m3-small": 48}
# Their products. The last layer of granite and of MiniMax computes only one token.
EXPERTS = {"nano-30b": 46, "super-120b": 80, "super-small": 20, "granite-h-small": 117, "minimax-m3-small": 66}


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")
    return functools.cache(lambda preset: write_hollow(preset, folder / f"{preset}.gguf"))


@pytest.fixture(scope="session")
def unread(tmp_path_factory):
    library = tmp_path_factory.mktemp("unread") / "unread.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("unread.c")], check=True)
    return library


@pytest.fixture
def verdicts(host, hollow, unread, tmp_path, monkeypatch):
    """Gives, for each rule that did anything, its counts by path and by reason."""
    monkeypatch.setenv("LD_PRELOAD", str(unread))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def verdicts(preset, card, flags=ONE_UBATCH_AND_A_DECODE):
        counters = explain(host, hollow(preset), CARDS[card], flags)
        assert counters["scratch_bytes"] <= 256e6
        rules = {*counters["paths"], *counters["declined"]}
        return present({rule: counters["paths"].get(rule, {}) | counters["declined"].get(rule, {}) for rule in rules})

    return verdicts


def present(counts_by_rule):
    found = {rule: {key: count for key, count in counts.items() if count} for rule, counts in counts_by_rule.items()}
    return {rule: counts for rule, counts in found.items() if counts}


def tune(card, tokens):
    """Gives it the stored record of version 1, with these tokens for every type."""
    path = cache.tuning_dir() / f"{record.in_file_name(CARDS[card].name)}.txt"
    path.parent.mkdir(parents=True)
    path.write_text((RECORDS / "version-1.txt").read_text().replace(" 128\n", f" {tokens}\n"))
    return path


def expected(preset, generation):
    """With a tuning record on the cards that need one."""
    spec = PRESETS[preset].spec
    n_mixer, n_attention, n_sparse = (
        sum(map(spec.layers.count, kinds)) for kinds in ((MAMBA, PARALLEL), (ATTENTION, PARALLEL, SPARSE), (SPARSE,))
    )
    is_turing, is_hopper = generation == "turing", generation == "hopper"
    wgmma, cublas, small, routers = PRODUCTS[preset]
    attention = (
        "decode attention needs an Ampere card or a later one" if is_turing
        else "prepare+split-kv" if is_hopper and preset == "llama-8b"  # where the host's kernel is slowest
        else "it would save less than a waypoint costs" if is_hopper
        else "it is not known to be faster on this card"
    )  # fmt: skip
    indexer = "the indexer needs an Ampere card or a later one" if is_turing else "mma"
    experts = NOT_TUNED if not is_hopper else SMALL if preset == "minimax-m3-small" else "wgmma"
    joined = JOINED.get(preset, 0) * is_hopper
    taken = {"wgmma": wgmma + joined, "cublas": cublas} if is_hopper else {"cublas": wgmma + cublas}
    return present(
        {
            "scan": {"gemm" if is_turing else "fused": n_mixer, SHORT: n_mixer},
            "mixer": {"the gemm path has no mixer" if is_turing else "fused": n_mixer},
            "projection": taken | {SMALL: small - joined, NO_KERNEL: routers + n_sparse * is_turing},
            "experts": {experts: EXPERTS.get(preset, 0)},
            "decode_attention": {attention: n_attention},
            "indexer": {indexer: n_sparse, "it has 64 tokens or fewer": n_sparse},
        }
    )


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("preset", PRODUCTS)
def test_takes_and_refusals(verdicts, monkeypatch, preset, generation):
    for rule in (*FEW_TOKENS, "PREFILL_ATTENTION"):  # these have tests of their own
        monkeypatch.setenv(f"GGML_SSD_{rule}", "off")
    if generation != "hopper":
        tune(GENERATIONS[generation], 128)
    assert verdicts(preset, GENERATIONS[generation]) == expected(preset, generation)


@pytest.mark.parametrize("card", sorted(set(CARDS) - {"h100", "h200"}))
def test_a_card_with_no_record_gets_no_projections(verdicts, card):
    assert verdicts("mamba2-130m", card)["projection"] == {NOT_TUNED: 48}


def test_a_record_comes_before_hoppers_own_costs(verdicts):
    tune("h100", 0)
    assert verdicts("mamba2-130m", "h100")["projection"] == {
        "the host is faster for this type of weights on this card": 48
    }


def test_a_record_as_windows_saves_it(verdicts):
    path = tune("rtx-4090", 128)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert verdicts("mamba2-130m", "rtx-4090")["projection"] == {"cublas": 24, SMALL: 24}


@pytest.fixture
def write_record(host, verdicts):
    def write(*lines, card="rtx-4090", capability=89, host_version=None):
        found = probe(host)
        owner = Card(CARDS[card].name, capability)
        path = HostCard(owner, "", found["version"], host_version or found["host"]["version"]).record_file
        record.check_updatable(path)
        path.write_text("".join(f"{line}\n" for line in (record.HEADER, *lines)))
        return path

    return write


def test_a_record_turns_rules_on_where_they_gain(verdicts, write_record):
    write_record().write_bytes((RECORDS / "version-2.txt").read_bytes())
    found = verdicts("nano-30b", "rtx-4090")
    assert (set(found["experts"]), found["decode_attention"]) == ({"mma", NO_GAIN}, {"prepare+split-kv": 6})
    assert (found["mixer"], found["scan"]["fused"]) == ({NO_GAIN: 23}, 23)
    assert {"cublas", NOT_TUNED} <= set(found["projection"])


@pytest.mark.parametrize("rule", ["scan", "mixer", "projection"])
def test_a_rule_that_was_found_wrong_is_off(verdicts, write_record, monkeypatch, rule):
    monkeypatch.setenv("GGML_SSD_PROJECTION", "on")
    write_record(f"{rule} wrong")
    found = verdicts("mamba2-130m", "rtx-4090")
    found = {name: found[name] for name in ("scan", "mixer", "projection")}
    off = {name for name, counts in found.items() if not {"fused", "cublas"} & set(counts)}
    assert off == {name for name in found if WRONG in found[name]} == {rule, *["mixer"] * (rule == "scan")}


def test_the_record_of_another_llama_cpp_still_decides(verdicts, write_record):
    lines = [f"projection:{kind} 64 cublas" for kind in ("q4_K", "q6_K")]
    write_record("scan wrong", *lines, host_version="0.1.0 other")
    found = verdicts("mamba2-130m", "rtx-4090")
    assert (found["scan"][WRONG], found["projection"]["cublas"]) == (24, 24)


@pytest.mark.parametrize(
    ("n_token", "projection", "experts"),
    [(512, "cublas", "mma"), (1024, "the host is faster for this number of tokens", NO_GAIN), (2048, "wgmma", "wgmma")],
)
def test_each_size_runs_on_the_records_engine(verdicts, write_record, n_token, projection, experts):
    kinds = ("q4_K", "q5_0", "q6_K", "q8_0")
    lines = [f"projection:{kind} 256 512 cublas, 2048 wgmma" for kind in kinds]
    write_record(*lines, *(f"experts:{kind} 3 24 mma, 96 wgmma" for kind in kinds), card="h100", capability=90)
    found = verdicts("nano-30b", "h100", ("-p", n_token, "-ub", n_token, "-n", 0))
    assert (set(found["projection"]) - {SMALL, NO_KERNEL}, found["experts"]) == ({projection}, {experts: 46})


def test_a_setting_comes_before_the_records_engine_and_each_type_has_its_own(verdicts, write_record, monkeypatch):
    monkeypatch.setenv("GGML_SSD_PROJECTION", "wgmma")
    lines = ("projection:q5_0 16 cublas", "experts:q5_0 3 mma", "experts:q8_0 3 wgmma")
    write_record(*lines, card="h100", capability=90)
    found = verdicts("nano-30b", "h100")
    assert ("cublas" in found["projection"], set(found["experts"])) == (False, {"mma", "wgmma"})
    assert found["experts"]["mma"] > found["experts"]["wgmma"]  # only some down products are Q8_0


def test_the_switch_for_every_rule_overrules_a_record(verdicts, write_record, monkeypatch):
    write_record("scan 0", "mixer 0", "projection:q4_K 0")
    assert "fused" not in verdicts("mamba2-130m", "rtx-4090")["scan"]
    monkeypatch.setenv("GGML_SSD_RULES", "on")
    found = verdicts("mamba2-130m", "rtx-4090")
    assert (found["mixer"], "cublas" in found["projection"]) == ({"fused": 24}, True)


def test_version_1_fills_in_for_a_later_record(verdicts, write_record):
    tune("rtx-4090", 128)
    write_record("scan 65", "projection:q4_K 4096", "no_such_rule 1", "mixer -1", "mixer:q4_K 0")
    found = verdicts("nano-4b", "rtx-4090")
    assert (set(found["projection"]), set(found["mixer"])) == (
        {"cublas", "the host is faster for so few tokens"},
        {"fused"},
    )


@pytest.mark.parametrize(
    ("preset", "card", "n_token"),
    [
        ("nano-9b", "h100", 1),
        ("nano-30b", "rtx-3090", 1),
        ("nano-30b", "rtx-5090", 32),
        ("super-small", "rtx-4090", 4),
        ("granite-h-small", "h100", 1),
    ],
)
def test_the_rules_for_few_tokens_take_every_layer(verdicts, monkeypatch, preset, card, n_token):
    for rule in FEW_TOKENS:
        monkeypatch.setenv(f"GGML_SSD_{rule}", "auto" if card == "h100" else "on")
    spec = PRESETS[preset].spec
    found = verdicts(preset, card, ("-p", n_token, "-n", 0))
    matrices = [tensor.role for tensor in tensors_of(spec) if len(tensor.shape) > 1]
    assert found["short_mixer"] == {"recurrent": spec.layers.count(MAMBA)}
    path = "matvec" if n_token <= 8 else "few"
    assert found.get("skinny_experts", {path: 0}) == {path: sum("_exps" in role for role in matrices)}
    assert found.get("router", {"top-k": 0}) == {"top-k": matrices.count("ffn_gate_inp.weight")}
    assert set(found["skinny"]) <= {"matvec", "few", "batch", "mma"}
    assert max(found["skinny"], key=found["skinny"].get) == {1: "matvec", 4: "few", 32: "batch"}[n_token]


def test_a_model_with_no_mixers_has_its_products_taken(verdicts):
    """The last layer's MLP has one token."""
    counts = (1, 2, 8, 9, 24, 25)
    one, two, eight, *more = (verdicts("llama-8b", "h100", ("-p", n_token, "-n", 0)) for n_token in counts)
    assert one["skinny"] == {"matvec": 225}
    assert two["skinny"] == eight["skinny"] == {"few": 221, "matvec": 4}
    for found in more:  # one product may be alone between the host's nodes
        assert (found["skinny"]["batch"] >= 220, set(found["skinny"]) - {UNPAID}) == (True, {"batch", "matvec"})


@pytest.mark.parametrize(("n_token", "n_taken"), [(1, 96), (4, 1)])
def test_small_products_pay_for_their_waypoints_only_for_one_token(host, verdicts, tmp_path, n_token, n_taken):
    """Mamba-1's input and output products have a norm, a gate and a sum between them. The other two stand alone."""
    model = write_hollow("mamba-370m", tmp_path / "model.gguf", "q8_0")
    assert explain(host, model, CARDS["h100"], ("-p", n_token, "-n", 0))["paths"]["skinny"] == {"matvec": n_taken}


@pytest.mark.parametrize("n_token", [1, 4])
def test_small_products_among_the_hosts_nodes_go_back_to_it_but_routers_do_not(verdicts, n_token):
    """Attention's output product stays, as it shares the router's waypoint."""
    found = verdicts("minimax-m3-small", "h100", ("-p", n_token, "-n", 0))
    assert found["skinny"][UNPAID] > 0.8 * sum(found["skinny"].values())
    assert found["router"] == {"top-k": 23}


@pytest.mark.parametrize(("n_seq", "n_on_few"), [(2, 0), (4, 1)])
def test_an_output_matrix_of_short_rows_pays_for_its_waypoint_with_enough_tokens(player, hollow, n_seq, n_on_few):
    model = SmallModel(PRESETS["mamba2-130m"].spec, hollow("mamba2-130m"))
    settings = {"CUDA_VISIBLE_DEVICES": "", "GGML_SSD_EXPLAIN": str(CARDS["h100"])}
    playback = player.play(model, Script(saves_states=False).decode(*[1] * n_seq), settings, n_seq=n_seq, repack=0)
    assert playback.paths("skinny").get("few", 0) == n_on_few


@pytest.mark.parametrize(
    ("preset", "n_token", "path"),
    [("mamba2-130m", 4, "mma"), ("mamba2-130m", 16, "mma"), ("mamba2-2.7b", 4, "few"), ("mamba2-2.7b", 16, "batch")],
)
def test_only_large_products_of_few_tokens_run_in_one_launch(verdicts, preset, n_token, path):
    assert {"mma", "few", "batch"} & set(verdicts(preset, "h100", ("-p", n_token, "-n", 0))["skinny"]) == {path}


@pytest.mark.parametrize("preset", ["nano-30b", "qwen3.5-35b"])
def test_one_tokens_router_joins_its_experts_and_the_shared_one(host, hollow, verdicts, preset):
    settings = {"GGML_SSD_EXPLAIN": str(CARDS["h100"]), "GGML_SSD_LOG": "1"}
    settings["GGML_BACKEND_PATH"] = str(library.library_path())
    flags = ("-m", hollow(preset), "-p", "1", "-n", "0", "-r", "1", "--repack", "0")
    log = subprocess.run(
        [host.bin_dir / "llama-bench", *flags],
        env=host.environment() | settings,
        capture_output=True,
        text=True,
        check=True,
    ).stderr
    assert ("with its experts" in log, "with a shared expert" in log) == (True, True)


@pytest.mark.parametrize("preset", ["qwen3.5-35b", "qwen3.5-27b", "qwen3-next-small", "gpt-oss-20b"])
@pytest.mark.parametrize("n_token", [1, 4])
def test_the_host_keeps_no_node_of_a_layer(host, hollow, verdicts, preset, n_token):
    """It embeds the tokens, picks those that have logits, adds their residual and norms them."""
    flags, placement = ("-p", n_token, "-n", 0), {"GGML_SSD_EXPLAIN_PLACEMENT": "999 0 1"}
    left = explain(host, hollow(preset), CARDS["h100"], flags, placement)["declined"]["host/gpu"]
    assert left == {"GET_ROWS": 3, "ADD": 1, "RMS_NORM": 1, "MUL": 1}


def test_products_of_one_norm_come_together_and_fold_it_in(host, hollow, verdicts):
    """Kimi's are parted by the second halves of its gates. In a prompt, Qwen's take two paths."""
    placement = {"GGML_SSD_EXPLAIN_PLACEMENT": "999 0 1"}
    for preset, n_token, n_norm in (("kimi-linear-small", 1, 4), ("qwen3.5-27b", 2048, 2)):
        flags = ("-p", n_token, "-ub", 2048, "-n", 0)
        assert (
            explain(host, hollow(preset), CARDS["h100"], flags, placement)["declined"]["host/gpu"]["RMS_NORM"] <= n_norm
        )


def test_products_that_save_nothing_stay_between_the_mixers_that_do(verdicts):
    assert verdicts("mamba2-2.7b", "h100", ("-p", 4, "-n", 0))["skinny"] == {"few": 128, "matvec": 1}


def test_experts_with_more_than_two_tokens_each_go_to_the_rule_for_prompts(verdicts):
    few, more = (verdicts("nano-30b", "h100", ("-p", n_token, "-n", 0)) for n_token in (42, 43))
    assert (few["skinny_experts"], "experts" in few) == ({"few": 46}, False)
    assert (more["experts"], set(more["router"])) == ({"wgmma": 46}, {"its experts have more than two tokens each"})


@pytest.mark.parametrize(
    ("setting", "value", "absent"),
    [
        ("PROJECTION", "off", {"skinny"}),
        ("EXPERTS", "off", {"router", "skinny_experts"}),
        ("SCAN", "off", {"short_mixer"}),
        ("MIXER", "0", {"short_mixer"}),
    ],
)
def test_the_setting_for_a_prompts_work_also_turns_off_its_rule_for_few_tokens(
    verdicts, monkeypatch, setting, value, absent
):
    monkeypatch.setenv(f"GGML_SSD_{setting}", value)
    assert set(map(str.lower, FEW_TOKENS)) - set(verdicts("nano-30b", "h100", ("-p", 1, "-n", 0))) == absent


@pytest.mark.parametrize("generation", GENERATIONS)
def test_every_card_gets_the_short_mixer_with_no_record(verdicts, generation):
    assert verdicts("nano-9b", GENERATIONS[generation], ("-p", 1, "-n", 0))["short_mixer"] == {"recurrent": 27}


def test_turing_gets_only_the_short_mixer_and_the_router(verdicts, monkeypatch):
    for rule in FEW_TOKENS:
        monkeypatch.setenv(f"GGML_SSD_{rule}", "on")
    found, too_old = verdicts("nano-30b", "t4", ("-p", 1, "-n", 0)), "the card is older than Ampere"
    assert (found["short_mixer"], found["skinny_experts"]) == ({"recurrent": 23}, {too_old: 46})
    assert (found["router"], set(found["skinny"])) == ({"top-k": 23}, {too_old})


def test_auto_takes_few_tokens_as_the_record_says(verdicts, write_record, monkeypatch):
    for rule in FEW_TOKENS:
        monkeypatch.setenv(f"GGML_SSD_{rule}", "auto")
    write_record("short_mixer 1 4", "router 2 8", "skinny:q5_0 2 8", "skinny:q4_K/1 1 1")
    one, eight = (verdicts("nano-30b", "rtx-4090", ("-p", n_token, "-n", 0)) for n_token in (1, 8))
    assert (one["short_mixer"], eight["short_mixer"]) == ({"recurrent": 23}, {NO_GAIN: 23})
    assert (one["router"], eight["router"]) == ({NO_GAIN: 23}, {"top-k": 23})
    assert ("few" in one["skinny"], "few" in eight["skinny"], one["skinny_experts"]) == (False, True, {NOT_TUNED: 46})
    assert (one["skinny"]["matvec"], one["skinny"][UNPAID]) == (23, 6)  # attention's output is small, and alone


@pytest.mark.parametrize("preset", ["qwen3.5-27b", "gpt-oss-20b", "llama-8b", "nano-30b"])
def test_hopper_takes_attention_with_its_neighbours_over_a_short_cache(verdicts, preset):
    found = verdicts(preset, "h100", ("-p", 4, "-n", 1))["decode_attention"]
    assert found == {"prepare+split-kv": 2 * PRESETS[preset].spec.layers.count(ATTENTION)}


def test_hopper_takes_attention_over_a_long_cache(verdicts):
    flags = ("-p", 0, "-n", 1, "-d", 65536, "-ub", 2048)
    assert verdicts("nano-30b", "h100", flags)["decode_attention"] == {"prepare+split-kv": 6}


@pytest.mark.parametrize("cache", ["q8_0", "q4_0"])
@pytest.mark.parametrize(("depth", "verdict"), [(32768, "split-kv"), (0, "it would save less than a waypoint costs")])
def test_a_quantized_cache_is_taken_where_it_is_long(verdicts, cache, depth, verdict):
    flags = ("-p", 0, "-n", 1, "-d", depth, "-ub", 2048, "-ctk", cache, "-ctv", cache)
    assert verdicts("nano-30b", "h100", flags)["decode_attention"] == {verdict: 6}


@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        ("nano-9b", ("-p", 512, "-ub", 512)),
        ("nano-9b", ("-p", 8192, "-ub", 8192, "-b", 8192, "-ctk", "q8_0", "-ctv", "q8_0")),
        ("nano-30b", ("-p", 2048, "-ub", 2048, "-d", 32768)),
    ],
)
def test_prefill_attention_classifies_the_mask_once_a_ubatch(verdicts, monkeypatch, preset, flags):
    monkeypatch.setenv("GGML_SSD_PREFILL_ATTENTION", "on")
    found = verdicts(preset, "h100", (*flags, "-n", 0))["prefill_attention"]
    n_ubatch, n_layer = 17 if "-d" in flags else 1, PRESETS[preset].spec.layers.count(ATTENTION)
    n_part = 2 if preset == "nano-30b" else 1  # whose graph has attention in its head too
    before = "" if "-ctk" in flags else "prepare+"
    assert found == {f"{before}classify+wgmma": n_ubatch * n_part, f"{before}wgmma": n_ubatch * (n_layer - n_part)}


@pytest.mark.parametrize(
    ("card", "n_token", "verdicts_of_layers"),
    [
        ("h100", 1024, {"prepare+classify+wgmma": 1, "prepare+wgmma": 3}),
        ("h100", 256, {"the host is faster for so few queries and keys": 4}),
        ("rtx-5090", 1024, {"prefill attention needs a Hopper card": 4}),
    ],
)
def test_prefill_attention_by_default(verdicts, card, n_token, verdicts_of_layers):
    assert verdicts("nano-9b", card, ("-p", n_token, "-ub", 1024, "-n", 0))["prefill_attention"] == verdicts_of_layers


def test_prefill_attention_follows_the_record(verdicts, write_record, monkeypatch):
    monkeypatch.setenv("GGML_SSD_PREFILL_ATTENTION", "auto")
    write_record("prefill_attention:128/f16 1024", card="h100", capability=90)
    found = [set(verdicts("nano-9b", "h100", ("-p", n, "-ub", n, "-n", 0))["prefill_attention"]) for n in (1023, 1024)]
    assert found == [{NO_GAIN}, {"prepare+classify+wgmma", "prepare+wgmma"}]


def test_the_command(host, hollow, capsys):
    arguments = ["explain", "--host", str(host.bin_dir), "-m", str(hollow("tiny")), "--card", "T4"]
    assert cli.main(arguments) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "tiny.gguf on Tesla T4",
        "scan 3 taken, on the path gemm",
        "short_mixer 3 taken, on the path recurrent",
    } < set(lines)
    assert any(line.startswith("skinny ") and " left to the host: " in line for line in lines)
    assert cli.main([*arguments, "--json", "--", "-p", "200", "-n", "0", "-ub", "100"]) == 0
    assert json.loads(capsys.readouterr().out)["taken"] == {"scan": 6}


def test_an_older_host_is_refused(conda_host, hollow, capsys):
    assert cli.main(["explain", "--host", str(conda_host.bin_dir), "-m", str(hollow("tiny")), "--card", "h100"]) == 1
    assert "too old" in capsys.readouterr().err


@pytest.mark.parametrize("preset", ["qwen3.5-35b", "qwen3.5-27b", "qwen3-next-small", "kimi-linear-small"])
def test_every_gated_delta_net_is_taken_whole(verdicts, write_record, preset):
    """A record is enough to have the nodes reordered, without which their inputs would share memory."""
    write_record("delta_net 65", "short_delta_net 1 64")
    n_layer = PRESETS[preset].spec.layers.count(DELTA)
    found = verdicts(preset, "rtx-4090", ONE_UBATCH_AND_A_DECODE)
    assert (found["delta_net"], found["short_delta_net"]) == ({"mixer": n_layer}, {"recurrent": n_layer})
