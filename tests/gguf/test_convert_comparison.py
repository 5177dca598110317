"""A tokenizer converts if llama.cpp is seen to give transformers' tokens, and otherwise needs --inexact."""

import json
import shutil

import pytest
from gguf import GGUFReader
from small_tokenizers import N_VOCAB, SPLITS, TEXTS, sentencepiece_model

from ggml_ssd.commands.convert import describe_host
from ggml_ssd.hosts import Host
from ssd_gguf.convert import convert

SETTINGS = "tokenizer_config.json"
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


@pytest.fixture(params=["host", "stand-in"])
def llama_cpp(request, host):
    """The verdict must be the same where no llama.cpp is installed."""
    return describe_host(host) if request.param == "host" else None


def change_tokenizer(checkpoint, change):
    content = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())
    change(content)
    checkpoint.edit("tokenizer.json", **content)


def loaded(checkpoint):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(checkpoint.folder)


def field(path, key):
    return GGUFReader(path).fields[key].contents()


def with_two_openers(content):
    single = content["post_processor"]["single"]
    single.insert(0, single[0])


def with_unmerged_tokens(content):
    content["model"] |= {"merges": content["model"]["merges"][:-100], "ignore_merges": True}


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("granite", lambda t: t["added_tokens"][2].update(lstrip=True), "lstrip"),
        ("granite", lambda t: t["added_tokens"][2].update(rstrip=True), "rstrip"),
        ("granite", lambda t: t["added_tokens"][3].update(single_word=True), "single_word"),
        ("granite", lambda t: t.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        ("granite", lambda t: t.update(normalizer={"type": "NFKC"}), "NFKC"),
        ("granite", lambda t: t["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True), "add_prefix_space"),
        (
            "granite",
            lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": ".."}),
            "--pre-tokenizer",
        ),
        ("granite", lambda t: t["added_tokens"][3].update(id=635), "listed as 635"),
        ("granite-rope", with_unmerged_tokens, "ignore_merges"),
        ("nemotron", with_two_openers, "cannot follow the tokenizer"),
    ],
)
def test_what_llama_cpp_cannot_follow_needs_the_flag(name, change, cause, llama_cpp, editable, differing):
    checkpoint = editable(name)
    change_tokenizer(checkpoint, change)
    assert cause in differing(checkpoint, llama_cpp=llama_cpp)[0]


def respelled_rule(content):
    content["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": f"(?:{SPLITS['dbrx']})"}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("granite", lambda t: t.update(normalizer={"type": "Sequence", "normalizers": []})),
        ("granite", lambda t: t.update(truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0})),
        ("granite", respelled_rule),
        ("granite", with_unmerged_tokens),
        ("nemotron", lambda t: t["model"].update(ignore_merges=False)),
    ],
)
def test_what_only_looks_different_converts(name, change, llama_cpp, editable, converted, stock):
    checkpoint = editable(name)
    change_tokenizer(checkpoint, change)
    path = converted(checkpoint, llama_cpp=llama_cpp)
    assert stock.tokenize(path, TEXTS) == loaded(checkpoint)(TEXTS).input_ids


def test_a_rule_that_is_named_is_tested_too(llama_cpp, clean, differing):
    message, path = differing(clean("granite"), llama_cpp=llama_cpp, pre_tokenizer="gpt-2")
    assert "cannot follow the tokenizer" in message
    assert field(path, "tokenizer.ggml.pre") == "gpt-2"


def test_a_host_whose_libraries_do_not_load_leaves_it_to_the_stand_in(host, editable, warned, differing, tmp_path):
    shutil.copy(host.tool("llama-bench"), tmp_path)
    for name in ("libggml-base.so", "libllama.so"):
        (tmp_path / name).write_text("for another machine")
    checkpoint, broken = editable("granite"), describe_host(Host.at(tmp_path))
    (warning,) = warned(checkpoint, llama_cpp=broken)[1]
    assert "cannot run a tokenizer here" in warning
    checkpoint.edit("tokenizer.json", normalizer={"type": "Lowercase"})
    assert "Lowercase" in differing(checkpoint, llama_cpp=broken)[0]


def test_gpt_neoxs_normalizer_needs_no_flag_and_is_recorded(llama_cpp, editable, converted):
    checkpoint = editable("mamba2")
    checkpoint.edit("tokenizer.json", normalizer={"type": "NFC"})
    (difference,) = field(converted(checkpoint, llama_cpp=llama_cpp), "ggml_ssd.differences")
    assert "NFC" in difference


def test_nemotrons_rule_needs_no_flag_in_a_build_that_splits_at_marks(clean, warned, conda_host):
    (warning,) = warned(clean("nemotron"), llama_cpp=describe_host(conda_host))[1]
    assert "ends a word at a combining mark" in warning


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token": "<|im_end|>"},
        {"additional_special_tokens": ["<a>", "<|im_end|>"]},
        {"extra_special_tokens": {"image_token": "<a>"}, "pad_token": "<|im_end|>"},
    ],
)
def test_a_token_that_only_the_settings_name(settings, llama_cpp, editable, converted, stock):
    checkpoint, texts = editable("granite"), ["x<|im_end|>y <a>"]
    checkpoint.edit(SETTINGS, **settings)
    assert stock.tokenize(converted(checkpoint, llama_cpp=llama_cpp), texts) == loaded(checkpoint)(texts).input_ids


def test_a_token_with_no_embedding_needs_the_flag(editable, differing):
    checkpoint = editable("granite")
    checkpoint.edit(SETTINGS, additional_special_tokens=[f"<{n}>" for n in range(20)])
    message, path = differing(checkpoint)
    assert "has no row in the embedding" in message
    assert len(field(path, "tokenizer.ggml.tokens")) == N_VOCAB


@pytest.mark.parametrize(("add_bos", "add_eos"), [(False, False), (True, True)])
def test_tokenizer_json_frames_a_text_even_beside_a_model(add_bos, add_eos, editable, warned, conda_host, older_stock):
    checkpoint = editable("codestral")
    tokenizer = loaded(checkpoint)
    tokenizer.add_bos_token, tokenizer.add_eos_token = add_bos, add_eos
    tokenizer.save_pretrained(checkpoint.folder)
    (checkpoint.folder / "tokenizer.model").write_bytes(sentencepiece_model())
    path, (warning,) = warned(checkpoint, llama_cpp=describe_host(conda_host))
    assert "the file follows tokenizer.model" in warning
    assert older_stock.tokenize(path, TEXTS) == loaded(checkpoint)(TEXTS).input_ids


def test_an_older_build_cannot_put_a_space_only_first(clean, differing, conda_host):
    assert "prepend_scheme is first" in differing(clean("codestral"), llama_cpp=describe_host(conda_host))[0]


@pytest.mark.parametrize("add_prefix_space", [True, False])
def test_sentencepieces_own_symbols_and_prefix(add_prefix_space, llama_cpp, editable, converted, stock):
    checkpoint = editable("codestral")
    checkpoint.remove_tokenizer()
    (checkpoint.folder / "tokenizer.model").write_bytes(sentencepiece_model(user_defined_symbols=["[DOC_1]"]))
    (checkpoint.folder / SETTINGS).write_text(json.dumps({"add_prefix_space": add_prefix_space}))
    path = converted(checkpoint, llama_cpp=llama_cpp)
    tokens = field(path, "tokenizer.ggml.tokens")
    assert [tokens[n] for n in stock.tokenize(path, ["a[DOC_1]"])[0]] == [
        "<s>",
        "▁" * add_prefix_space + "a",
        "[DOC_1]",
    ]


def test_sentencepieces_normalizer_needs_the_flag(llama_cpp, editable, differing):
    checkpoint = editable("codestral")
    checkpoint.remove_tokenizer()
    (checkpoint.folder / "tokenizer.model").write_bytes(sentencepiece_model(remove_extra_whitespaces=True))
    assert "cannot follow the tokenizer" in differing(checkpoint, llama_cpp=llama_cpp)[0]


def test_a_template_gets_the_names_of_tokens_that_llama_cpp_lacks(editable, converted):
    checkpoint = editable("granite")
    checkpoint.edit(SETTINGS, bos_token=None, pad_token="<|turn|>")
    template = "{{ bos_token }}{% for m in messages %}{{ pad_token + m.content + eos_token }}{% endfor %}"
    (checkpoint.folder / "chat_template.jinja").write_text(template)
    path, tokenizer = converted(checkpoint), loaded(checkpoint)
    expected = tokenizer.apply_chat_template(CHAT, tokenize=False)
    tokenizer.pad_token = None
    tokenizer.bos_token = field(path, "tokenizer.ggml.tokens")[field(path, "tokenizer.ggml.bos_token_id")]
    written = field(path, "tokenizer.chat_template")
    assert tokenizer.apply_chat_template(CHAT, tokenize=False, chat_template=written) == expected


def test_a_chat_that_llama_cpp_would_close_needs_the_flag(llama_cpp, editable, differing):
    checkpoint = editable("granite")
    tokenizer = loaded(checkpoint)
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(checkpoint.folder)
    assert "the chat template's prompt" in differing(checkpoint, llama_cpp=llama_cpp)[0]


def test_a_chat_that_llama_cpp_opens_is_recorded(editable, tmp_path):
    checkpoint = editable("nemotron")
    (difference,) = convert(checkpoint.folder, tmp_path / "bare.gguf").differences
    assert "opens a chat with it too" in difference
    template = checkpoint.folder / "chat_template.jinja"
    template.write_text("{{ bos_token }}" + template.read_text())
    assert convert(checkpoint.folder, tmp_path / "opened.gguf").differences == ()


def test_a_template_cannot_leave_the_sandbox(editable, converted, tmp_path):
    checkpoint, mark = editable("granite"), tmp_path / "ran"
    template = f"{{{{ raise_exception.__globals__['__builtins__']['open']('{mark}', 'w') }}}}"
    (checkpoint.folder / "chat_template.jinja").write_text(template)
    converted(checkpoint)
    assert not mark.exists()
