"""Each environment variable, with good and bad values, in a real tool."""

import json

import pytest
from tool_runner import N_MAMBA_LAYER, PERPLEXITY_TOLERANCE, SHORT

from ggml_ssd.hosts.probe import probe


@pytest.mark.parametrize("setting", [{"GGML_SSD": 0}, {"GGML_SSD_SCAN": "off"}], ids=str)
def test_turned_off_is_stock(each_device, setting):
    outcome = each_device.perplexity(*SHORT, **setting)
    assert outcome.n_taken == 0
    assert outcome.perplexity == each_device.stock_perplexity(*SHORT)
    assert not outcome.backend_lines


@pytest.mark.parametrize(
    "setting",
    [
        {"GGML_SSD": 1},
        {"GGML_SSD_LOG": 0},
        {"GGML_SSD_SCAN": "auto"},
        {"GGML_SSD_RULES": "on", "GGML_SSD_PROJECTION": "auto"},
        {"GGML_SSD_SCAN": "fused"},
        {"GGML_SSD_SCAN": "fused-mma"},
        {"GGML_SSD_SCAN": "gemm"},
        {"GGML_SSD_MIXER": 1},
        {"GGML_SSD_CPU": "baseline"},
        {"GGML_SSD_PRECISION": "fast"},
        {"GGML_SSD_PRECISION": "strict"},
        dict.fromkeys(["GGML_SSD", "GGML_SSD_LOG", "GGML_SSD_SCAN", "GGML_SSD_PRECISION", "GGML_SSD_MIN_TOKENS"], ""),
    ],
    ids=str,
)
def test_values_that_leave_the_cpu_path_alone(cpu, setting):
    outcome = cpu.perplexity(*SHORT, **setting)
    assert outcome.paths == outcome.mixers == {"cpu": N_MAMBA_LAYER}
    assert not outcome.backend_lines


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fast", "strict"])
def test_auto_chooses_the_fused_path(gpu, precision, measured):
    outcome = gpu.perplexity(*SHORT, GGML_SSD_SCAN="auto", GGML_SSD_PRECISION=precision, GGML_SSD_LOG=1)
    measured(f"stock {gpu.stock_perplexity(*SHORT)}, ours {outcome.perplexity}, {outcome.backend_lines}")
    assert outcome.paths == outcome.mixers == {"fused": N_MAMBA_LAYER}
    assert any("strict" in line for line in outcome.backend_lines) == (precision == "strict")


@pytest.mark.parametrize(
    ("threshold", "ubatch", "n_ubatch_taken"),
    [("", 64, 0), ("", 65, 3), (63, 64, 4), (256, 256, 0), (255, 256, 1), (1, 17, 15)],
)
def test_threshold_takes_only_longer_sequences(cpu, threshold, ubatch, n_ubatch_taken):
    outcome = cpu.perplexity(*SHORT, "-ub", ubatch, GGML_SSD_MIN_TOKENS=threshold)
    n_ubatch = -(-256 // ubatch)
    assert outcome.n_taken == n_ubatch_taken * N_MAMBA_LAYER
    assert sum(outcome.declined.values()) == (n_ubatch - n_ubatch_taken) * N_MAMBA_LAYER
    assert outcome.perplexity == pytest.approx(cpu.stock_perplexity(*SHORT, "-ub", ubatch), rel=PERPLEXITY_TOLERANCE)


def test_log_gives_each_plan_and_each_reason_once(cpu):
    # Each chunk is two ubatches of 100 tokens, which are taken, and one of 56, which is not.
    outcome = cpu.perplexity("-c", 256, "-b", 256, "-ub", 100, "--chunks", 2, GGML_SSD_LOG=1)
    lines = outcome.backend_lines
    (reason,) = outcome.declined
    assert outcome.n_taken == 4 * N_MAMBA_LAYER
    assert len(lines) == len(set(lines))
    assert sum(reason in line for line in lines) == 1
    assert sum("cpu" in line and "100" in line for line in lines) == 1


def test_stats_hold_the_counters(cpu):
    counters = cpu.perplexity(*SHORT, "-ub", 100).counters
    assert counters["taken"] == {"scan": 2 * N_MAMBA_LAYER, "mixer": 2 * N_MAMBA_LAYER}
    assert list(counters["declined"]["scan"].values()) == [N_MAMBA_LAYER]
    assert counters["scratch_bytes"] > 0


def test_stats_replace_a_longer_file(cpu, tmp_path):
    path = tmp_path / "stats.json"
    path.write_text(json.dumps({"taken": {"x" * 10_000: 1}, "scratch_bytes": 0}))
    cpu.perplexity(*SHORT, "-ub", 100, GGML_SSD_STATS=path)
    assert json.loads(path.read_text())["taken"]["scan"] == 2 * N_MAMBA_LAYER


def test_stats_file_that_cannot_be_written_is_named_once(cpu, tmp_path):
    path = tmp_path / "no such folder" / "stats.json"
    outcome = cpu.perplexity(*SHORT, "-ub", 100, GGML_SSD_STATS=path)
    (line,) = outcome.backend_lines
    assert str(path) in line
    assert outcome.perplexity == cpu.perplexity(*SHORT, "-ub", 100).perplexity


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GGML_SSD", "maybe"),
        ("GGML_SSD_LOG", "verbose"),
        ("GGML_SSD_SCAN", "fastest"),
        ("GGML_SSD_SCAN", "%s%n"),
        ("GGML_SSD_PRECISION", "double"),
        ("GGML_SSD_MIXER", "off"),
        ("GGML_SSD_PROJECTION", "int4"),
        ("GGML_SSD_CPU", "sse"),
        ("GGML_SSD_EARLY_START", "no"),
        ("GGML_SSD_STAGE_INPUTS", "yes"),
        ("GGML_SSD_UPLOADS", "pinned"),
        ("GGML_SSD_PREFETCH_MIB", "2G"),
        ("GGML_SSD_MIN_TOKENS", "many"),
        ("GGML_SSD_MIN_TOKENS", "-1"),
        ("GGML_SSD_MIN_TOKENS", "8k"),
        ("GGML_SSD_MIN_TOKENS", "1.5"),
        ("GGML_SSD_MIN_TOKENS", "99999999999999999999999"),
    ],
)
def test_bad_value_is_named_in_one_line_and_the_default_used(cpu, name, value):
    outcome = cpu.perplexity(*SHORT, "-ub", 100, **{name: value})
    (line,) = outcome.backend_lines
    assert name in line
    assert value in line
    # The two ubatches of 100 tokens, and not the one of 56.
    assert outcome.paths == outcome.mixers == {"cpu": 2 * N_MAMBA_LAYER}


@pytest.fixture
def described(host, monkeypatch):
    def described(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return probe(host)

    return described


def test_one_switch_turns_every_rule_on(described):
    usual, forced = described()["settings"], described(GGML_SSD_RULES="on")["settings"]
    automatic = {name for name, value in usual.items() if value == "auto"}
    assert len(automatic) > 10
    assert forced == usual | dict.fromkeys(automatic, "on") | {"indexer": "1"}


def test_a_rules_own_setting_overrides_the_switch(described):
    own = {"GGML_SSD_SKINNY": "off", "GGML_SSD_EXPERTS": "auto", "GGML_SSD_ROUTER": "yes", "GGML_SSD_PROJECTION": ""}
    found = described(GGML_SSD_RULES="on", **own)
    chosen = [found["settings"][rule] for rule in ("skinny", "experts", "router", "projection")]
    assert chosen == ["off", "auto", "on", "on"]
    assert found["messages"] == ["GGML_SSD_ROUTER=yes is not one of auto, on, off; using on"]


def test_a_bad_switch_is_named_once_and_changes_nothing(described):
    usual, found = described(), described(GGML_SSD_RULES="all")
    assert found["settings"] == usual["settings"]
    assert found["messages"] == ["GGML_SSD_RULES=all is not one of auto, on; using auto"]
