"""The roles that tokens play: which opens a text, and which end a generation."""

from ...vocabulary import Vocabulary
from ..generation import Generation
from ..report import Report
from .original import Original
from .settings import Settings

END_ROLES = ("eos", "eot", "eom")
# llama.cpp ends a generation at these, whatever their role.
KNOWN_ENDS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "</s>")
_CLASS_DEFAULT_ENDS = [2]  # the eos_token_id of every family's config class


def assign_roles(
    vocabulary: Vocabulary, original: Original, settings: Settings, generation: Generation, report: Report
) -> list[int]:
    """Fills in the special ids and the frame. Returns the tokens that should end a generation."""
    id_of = {text: token_id for token_id, text in enumerate(vocabulary.tokens)}
    ids = {role: id_of[text] for role in ("bos", "eos", "unk", "pad") if (text := settings.text_of(role)) in id_of}
    ends = generation.ends
    if ends == _CLASS_DEFAULT_ENDS and not vocabulary.is_marker(ends[0]):
        report.warn(f"eos_token_id is transformers' default, here {vocabulary.tokens[ends[0]]!r}, so it is ignored")
        ends = []
    if "eos" in ids:
        ends = list(dict.fromkeys([ids.pop("eos"), *ends]))
    usual = [id_of[text] for text in KNOWN_ENDS if vocabulary.is_marker(id_of.get(text, -1))]

    # The token that closes a text must have the role eos. Those that llama.cpp knows by name need none.
    closing = list(dict.fromkeys(original.after[-1:] + (ends or usual[:1])))
    if len(closing) > len(END_ROLES):
        closing[1:] = sorted(closing[1:], key=lambda n: vocabulary.tokens[n] in KNOWN_ENDS)
    ids |= dict(zip(END_ROLES, closing, strict=False))
    # With no bos, llama.cpp would take token 11, and start an empty prompt with it.
    named = [ids["bos"]] if "bos" in ids else []
    if starts := [*original.before, *named, *filter(vocabulary.is_marker, generation.starts), *closing]:
        ids["bos"] = starts[0]

    vocabulary.special_ids = {role: n for role, n in ids.items() if n < len(vocabulary.tokens)}
    vocabulary.add_bos = bool(original.before) and "bos" in vocabulary.special_ids
    vocabulary.add_eos = bool(original.after) and "eos" in vocabulary.special_ids
    return ends
