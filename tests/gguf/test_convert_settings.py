"""A setting in a checkpoint's JSON files is kept, or stops the conversion, or is named. None is dropped in silence."""

import math

import pytest
from gguf import GGUFReader

from ggml_ssd.commands.convert import describe_host
from ggml_ssd.commands.demo import whole_text
from ggml_ssd.hosts.tokenizer import run_tokenizer
from ssd_gguf.convert.llama_cpp import LlamaCpp

GENERATION = "generation_config.json"


@pytest.mark.parametrize(
    ("name", "file", "changes", "cause"),
    [
        ("nemotron", "config.json", {"time_step_limit": [0.001, math.inf]}, "time_step_limit"),
        ("mamba2", "config.json", {"time_step_limit": [0, 100]}, "time_step_limit"),
        ("nemotron", "config.json", {"sliding_window": 128}, "sliding_window"),
        ("nemotron", "config.json", {"sliding_window": 128.0}, "sliding_window"),
        ("nemotron", "config.json", {"attention_window": 128}, "reads sliding_window"),
        ("nemotron", "config.json", {"slidingWindow": 128}, "reads sliding_window"),
        ("mamba2", "config.json", {"remove": ["layer_norm_epsilon"], "rms_norm_eps": 0.1}, "reads layer_norm_epsilon"),
        ("granite", "config.json", {"remove": ["logits_scaling"], "logit_scaling": 3}, "reads logits_scaling"),
        ("mamba2", GENERATION, {"top_p": "high"}, "top_p should be"),
        ("mamba2", GENERATION, {"Temperature": 0.5}, "reads temperature"),
        ("mamba2", GENERATION, {"num_beams": 4}, "num_beams"),
        ("mamba2", GENERATION, {"stop_strings": ["User:"]}, "stop_strings"),
        ("mamba2", GENERATION, {"bad_words_ids": [[5, 6]]}, "bad_words_ids"),
        ("mamba2", "tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("mamba2", "tokenizer_config.json", {"remove": ["eos_token"], "EOS_Token": "</s>"}, "reads eos_token"),
    ],
)
def test_what_the_file_cannot_follow_needs_the_flag(name, file, changes, cause, editable, differing):
    checkpoint = editable(name)
    checkpoint.edit(file, **changes)
    assert cause in differing(checkpoint)[0]


def test_every_difference_is_named_at_once(editable, differing):
    checkpoint = editable("nemotron")
    checkpoint.edit(time_step_limit=[0, 1], sliding_window=16)
    checkpoint.edit(GENERATION, num_beams=2)
    message, _ = differing(checkpoint)
    assert all(key in message for key in ("time_step_limit", "sliding_window", "num_beams"))


def test_an_exact_file_is_the_same_with_the_flag(clean, converted):
    path = converted(clean("granite"), inexact=True)
    assert "ggml_ssd.differences" not in GGUFReader(path).fields
    assert path.read_bytes() == converted(clean("granite")).read_bytes()


@pytest.mark.parametrize("file", ["config.json", GENERATION, "tokenizer_config.json"])
def test_a_key_that_nothing_reads_is_named(file, editable, warned):
    checkpoint = editable("granite")
    checkpoint.edit(file, flavour="mint")
    (warning,) = warned(checkpoint)[1]
    assert "does not read: 'flavour'" in warning


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("nemotron-moe", {"norm_eps": 1e-5, "rope_theta": 1e4, "partial_rotary_factor": 1.0, "sliding_window": None}),
        ("nemotron", {"rms_norm_eps": 1e-5, "time_step_rank": 256, "num_query_groups": 8, "torch_dtype": "bfloat16"}),
        ("granite", {"normalization_function": "rmsnorm", "init_method": "mup", "rope_theta": 1e4}),
        ("falcon-h1", {"mlp_expansion_factor": 8, "mamba_use_mlp": True, "attn_layer_indices": None}),
        ("bamba", {"attn_rotary_emb": 8, "use_mamba_kernels": True}),
    ],
)
def test_the_further_keys_of_published_configs_change_nothing(name, keys, editable, is_same):
    checkpoint = editable(name)
    checkpoint.edit(**keys)
    assert is_same(checkpoint, name)


def sampling_of(path):
    fields = GGUFReader(path).fields
    return {key.rpartition(".")[2]: fields[key].contents() for key in fields if ".sampling." in key}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"temperature": 0.5, "top_k": 20.0, "min_p": 0}, {"temp": 0.5, "top_k": 20, "min_p": 0}),
        ({"do_sample": False, "temperature": 0.5}, {"temp": 0}),
        ({"repetition_penalty": 1.5}, {"penalty_repeat": 1.5, "penalty_last_n": 4096}),
    ],
)
def test_the_settings_for_sampling_carry_over(settings, expected, editable, converted):
    checkpoint = editable("nemotron")
    checkpoint.edit(GENERATION, **settings)
    assert sampling_of(converted(checkpoint)) == expected


def test_a_checkpoint_that_samples_gets_transformers_defaults_and_order(editable, converted, host):
    checkpoint = editable("mamba2")
    (checkpoint.folder / GENERATION).unlink()
    checkpoint.edit(do_sample=True, temperature=0.5, num_beams=1)
    path = converted(checkpoint)
    settings = sampling_of(path)
    order = settings.pop("sequence").split(";")
    assert settings == {"temp": 0.5, "top_k": 50, "top_p": 1, "min_p": 0, "penalty_repeat": 1}
    assert order.index("temperature") < order.index("top_k") < order.index("top_p")
    flags = ("-m", path, "-p", "a", "-n", 8, "-t", 1, "-s", 1, "-no-cnv", "--ignore-eos")
    own = ("--samplers", "temperature;top_k", "--temp", 0.5, "--top-k", 50)
    texts = [whole_text(host, "llama-completion", [*flags, *more], host.environment()) for more in ((), own)]
    assert texts[0] == texts[1] != ""


def test_tokens_that_are_never_generated(editable, converted, differing):
    checkpoint = editable("mamba2")
    checkpoint.edit(GENERATION, suppress_tokens=[9, 7], bad_words_ids=[[8]])
    assert GGUFReader(converted(checkpoint)).fields["tokenizer.ggml.suppress_tokens"].contents() == [7, 8, 9]
    assert "suppress_tokens" in differing(checkpoint, llama_cpp=LlamaCpp(features=frozenset()))[0]


@pytest.mark.parametrize(
    ("generation", "model", "expected"),
    [
        (1, 2, [1]),
        (None, 2, [1, 2]),
        ([1, 2.0], 1, [1, 2]),
        ([1, 100], 1, [1, 100]),
        (100, 1, [1, 100]),
        (639, 1, [1, 639]),
    ],
)
def test_generation_ends_where_the_checkpoints_does(generation, model, expected, editable, converted, host):
    checkpoint = editable("nemotron")  # its tokenizer's eos is 1
    checkpoint.edit(GENERATION, eos_token_id=generation)
    checkpoint.edit(eos_token_id=model)
    assert run_tokenizer(host, converted(checkpoint), [])[1] == expected


def with_ends(checkpoint, *texts):
    """Makes these special tokens, and lists them after </s> as ends. Returns all their ids."""
    from transformers import AutoTokenizer

    checkpoint.edit("tokenizer_config.json", extra_special_tokens=texts)
    ids = AutoTokenizer.from_pretrained(checkpoint.folder).convert_tokens_to_ids(["</s>", *texts])
    checkpoint.edit(GENERATION, eos_token_id=ids)
    return ids


@pytest.mark.parametrize("has_host", [True, False])
def test_a_fourth_end_needs_the_flag(has_host, editable, differing, host):
    checkpoint = editable("nemotron")
    last = with_ends(checkpoint, "<a>", "<b>", "<c>")[-1]
    message, _ = differing(checkpoint, llama_cpp=describe_host(host) if has_host else None)
    assert f"eos_token_id {last} ('<c>')" in message


def test_an_end_that_llama_cpp_knows_by_name_takes_no_role(editable, converted, host):
    checkpoint = editable("nemotron")
    ids = with_ends(checkpoint, "<|im_end|>", "<a>", "<b>")
    assert run_tokenizer(host, converted(checkpoint), [])[1] == ids
