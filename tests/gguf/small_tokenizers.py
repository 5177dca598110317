"""Small tokenizers of each kind that the supported models use, trained by their own libraries."""

import io
from importlib import resources

N_VOCAB = 640
CHAT_TEMPLATE = "{% for m in messages %}<|turn|>{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}"

TEXTS = [
    "It is a truth universally acknowledged, that they'll've said \"no\".",
    "café naïve Ångström São Paulo İstanbul straße",
    "日本語のテキスト、中文文本。한국어 문장",
    "🙂 👩‍👩‍👧‍👦 🇫🇷 ❤️ x🚀y",
    "a  b   c        d\t\te \n\n  f\r\ng    ",
    "12345678 3.14159 1,000,000 x2 ½",
    "camelCaseWords HTTPServer DON'T path/to/file\n",
    "cafe\u0301 nai\u0308ve and no\u00a0break",
]

# As the published tokenizer.json files spell them.
SPLITS = {
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "dbrx": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
SPLITS["llama-bpe"] = SPLITS["dbrx"]
SPLITS["qwen2"] = SPLITS["dbrx"].replace("{1,3}", "")
SPLITS["gpt-4o"] = (
    SPLITS["tekken"]
    .replace(r"\p{M}]+|", r"\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|")
    .replace(r"\p{M}]*|\p{N}", r"\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}")
)


def _corpus():
    """The test's texts are frequent, so that tokens span the places where rules differ."""
    prose = resources.files("ggml_ssd").joinpath("data/demo.txt").read_text(encoding="utf-8")
    return prose[:6000].splitlines() + TEXTS * 30


def save_byte_level(folder, rule):
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule not in SPLITS)]
    if rule == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif rule == "dbrx":
        steps.insert(0, pre_tokenizers.Split(Regex(SPLITS[rule]), "removed", invert=True))
    elif rule in SPLITS:
        steps.insert(0, pre_tokenizers.Split(Regex(SPLITS[rule]), "isolated"))
    tokenizer = Tokenizer(models.BPE(ignore_merges=rule in ("tekken", "llama-bpe")))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=N_VOCAB - 12,
        special_tokens=["<s>", "</s>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    tokenizer.add_tokens([AddedToken("<think>", special=False)])
    if rule == "gpt-2":  # GPT-NeoX adds runs of spaces
        tokenizer.add_tokens([" " * length for length in range(5, 1, -1)])
    if rule == "tekken":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def sentencepiece_model(**changes):
    """The bytes of a model with the settings of Mistral's, which has no line break in a piece."""
    import sentencepiece

    settings = {
        "model_type": "bpe",
        "vocab_size": N_VOCAB - 12,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "split_digits": True,
        "character_coverage": 0.99,
        "control_symbols": ["[INST]"],
        "hard_vocab_limit": False,
        "minloglevel": 2,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(_corpus()).split("\n")), model_writer=model, **settings | changes
    )
    return model.getvalue()


def save_converted_sentencepiece(folder):
    """What transformers 5 saves of a SentencePiece tokenizer: tokenizer.json alone."""
    from sentencepiece import SentencePieceProcessor
    from transformers import LlamaTokenizer

    model = SentencePieceProcessor(model_proto=sentencepiece_model())
    vocab = {model.id_to_piece(index): index for index in range(model.vocab_size())}
    cuts = ((piece[:at], piece[at:]) for piece in vocab for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True).save_pretrained(folder)
