"""The tokenizer, its special tokens and the chat template carry over."""

import json

import pytest
from gguf import GGUFReader, TokenType
from small_checkpoints import MODELS
from small_tokenizers import CHAT_TEMPLATE, N_VOCAB, TEXTS, sentencepiece_model

from ssd_gguf.convert import convert
from ssd_gguf.errors import ModelError

MARKED = ["a<|turn|>b</s><think> c", "  two spaces first", "\n"]


def field(path, key):
    found = GGUFReader(path).get_field(f"tokenizer.{key}")
    return found and found.contents()


@pytest.mark.parametrize("name", MODELS)
def test_tokens_match_transformers(name, clean, converted, stock):
    from transformers import PreTrainedTokenizerFast

    rule = MODELS[name][2]
    texts = TEXTS + MARKED
    path = converted(clean(name))
    assert field(path, "ggml.pre") == (rule or "domyn-small")
    expected = PreTrainedTokenizerFast.from_pretrained(clean(name).folder)(texts).input_ids
    assert stock.tokenize(path, texts) == expected


@pytest.mark.parametrize("file_name", ["tokenizer.model", "tokenizer.model.v3"])
@pytest.mark.parametrize("add_dummy_prefix", [True, False])
def test_tokens_match_sentencepiece(file_name, add_dummy_prefix, editable, converted, stock):
    from sentencepiece import SentencePieceProcessor

    checkpoint = editable("codestral")
    checkpoint.remove_tokenizer()
    model = sentencepiece_model(add_dummy_prefix=add_dummy_prefix)
    (checkpoint.folder / file_name).write_bytes(model)
    texts = [*TEXTS, *MARKED[1:]]
    path = converted(checkpoint)
    assert stock.tokenize(path, texts) == SentencePieceProcessor(model_proto=model).encode(texts, add_bos=True)
    assert field(path, "ggml.token_type")[field(path, "ggml.tokens").index("[INST]")] == TokenType.CONTROL


def test_special_tokens_keep_their_roles(editable, converted):
    checkpoint = editable("nemotron")
    checkpoint.edit("generation_config.json", eos_token_id=[1, 2])
    path = converted(checkpoint)
    assert [field(path, f"ggml.{role}_token_id") for role in ("bos", "eos", "eot")] == [0, 1, 2]
    types = dict(zip(field(path, "ggml.tokens"), field(path, "ggml.token_type"), strict=True))
    assert len(types) == N_VOCAB
    assert types["<|turn|>"] == TokenType.CONTROL
    assert types["<think>"] == TokenType.USER_DEFINED
    assert types[f"[PAD{N_VOCAB - 1}]"] == TokenType.UNUSED


@pytest.mark.parametrize("place", ["jinja", "tokenizer_config.json", "chat_template.json"])
def test_the_chat_template_carries_over(place, editable, converted):
    checkpoint = editable("nemotron")
    if place != "jinja":
        (checkpoint.folder / "chat_template.jinja").unlink()
        (checkpoint.folder / "chat_template.json").write_text("{}")
        checkpoint.edit(place, chat_template=CHAT_TEMPLATE)
    assert field(converted(checkpoint), "chat_template") == CHAT_TEMPLATE


def test_named_chat_templates_carry_over(editable, converted):
    checkpoint = editable("nemotron")
    checkpoint.edit("tokenizer_config.json", chat_template=[{"name": "tool_use", "template": "{{ tools }}"}])
    path = converted(checkpoint)
    assert field(path, "chat_template") == CHAT_TEMPLATE
    assert field(path, "chat_template.tool_use") == "{{ tools }}"


def test_vocab_and_merges_files_serve_as_well(editable, converted, stock):
    from tokenizers import Tokenizer

    checkpoint = editable("mamba2")
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    tokenizer.model.save(str(checkpoint.folder))
    added = {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}
    (checkpoint.folder / "added_tokens.json").write_text(json.dumps(added))
    (checkpoint.folder / "tokenizer.json").unlink()
    assert stock.tokenize(converted(checkpoint), TEXTS) == [tokenizer.encode(text).ids for text in TEXTS]


def test_a_bare_list_of_added_tokens_leaves_them_special(editable, is_same):
    checkpoint = editable("granite")
    (checkpoint.folder / "added_tokens.json").write_text(json.dumps({"<|turn|>": 2}))
    assert is_same(checkpoint, "granite")


def test_a_tokenizer_of_bytes_alone_loads(editable, converted, stock):
    checkpoint = editable("granite")
    model = json.loads((checkpoint.folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    checkpoint.edit("tokenizer.json", model=model | {"merges": []})
    lengths = [len(tokens) for tokens in stock.tokenize(converted(checkpoint), TEXTS)]
    assert lengths == [len(text.encode()) for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "rule", "words"),
    [
        ("mamba2", "nonsense", "unknown pre-tokenizer 'nonsense'"),
        ("mamba2", "GPT2", "did you mean 'gpt-2'?"),
        ("codestral", "gpt-2", "'gpt-2' is ignored"),
    ],
)
def test_a_split_rule_that_will_not_work_is_warned_of(name, rule, words, clean, tmp_path):
    assert words in convert(clean(name).folder, tmp_path / "out.gguf", pre_tokenizer=rule).warnings[0]


@pytest.mark.parametrize(
    ("changes", "cause"), [({"model_type": "unigram"}, "unigram"), ({"byte_fallback": False}, "byte fallback")]
)
def test_a_sentencepiece_model_that_llama_cpp_cannot_follow_is_refused(changes, cause, editable, converted):
    checkpoint = editable("codestral")
    (checkpoint.folder / "tokenizer.model").write_bytes(sentencepiece_model(**changes))
    with pytest.raises(ModelError, match=cause):
        converted(checkpoint)
