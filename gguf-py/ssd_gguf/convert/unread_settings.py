"""The keys of a JSON file that the converter has not read. Each is known to change nothing, or is named."""

import re
from difflib import get_close_matches
from fnmatch import fnmatchcase

from ..text import listed
from .config import Config
from .report import Report

_PROVENANCE = "_* auto_map *_version name_or_path *dtype architectures model_type *_class is_local local_files_only"
_TRAINING = """
    *dropout *_init *init_* initializer_range rescale_prenorm_residual time_step_min time_step_max time_step_floor
    mamba_dt_min mamba_dt_max dt_min dt_max *_loss_coef* gradient_checkpointing pretraining_tp unsloth_*
"""
_EXECUTION = """
    use_cache *chunk_size* use_mamba_kernels use_mem_eff_path fused_add_norm residual_in_fp32 num_logits_to_keep
    output_* return_dict* *_implementation cache_config max_cache_len *compile* low_memory moe_shared_expert_overlap
    torchscript use_bfloat16 tf_legacy_loss attn_cfg
"""
# The tensors' shapes settle these, or the family has no use for them.
_REDUNDANT = """
    expand mamba_expand intermediate_size mlp_expansion_factor time_step_rank *norm_before_gate n_shared_experts
    n_routed_experts num_local_experts num_experts_per_tok moe_*_size n_group topk_group norm_topk_prob
    routed_scaling_factor num_query_groups mtp_* num_nextn_predict_layers rope_theta rope_parameters rope_scaling
    partial_rotary_factor max_position_embeddings pad_vocab_size_multiple pad_token_id sep_token_id quantization
    vocab_size use_sliding_window
"""
# transformers writes these into any config, for other kinds of model.
_OTHER_TASKS = """
    id2label label2id is_decoder is_encoder_decoder add_cross_attention tie_encoder_decoder pruned_heads problem_type
    decoder_start_token_id
"""
# How much to generate or to encode, and how to pad or print it, is the caller's choice.
_CALLS = """
    max_length max_new_tokens max_time num_return_sequences early_stopping length_penalty diversity_penalty
    remove_invalid_values renormalize_logits *assistant* target_lookbehind use_mtp model_max_length model_input_names
    padding_side truncation_* stride pad_to_multiple_of pad_token_type_id clean_up_tokenization_spaces errors
    spaces_between_special_tokens trim_offsets use_default_system_prompt sp_model_kwargs backend from_slow use_fast
    *_file add_prefix_space legacy
"""
_HARMLESS = f"{_PROVENANCE} {_TRAINING} {_EXECUTION} {_REDUNDANT} {_OTHER_TASKS} {_CALLS}".split()

# Names that different families give one setting.
_SYNONYMS = (
    "layer_norm_epsilon layer_norm_eps rms_norm_eps rms_norm_epsilon norm_eps norm_epsilon",
    "hidden_act mlp_hidden_act mamba_hidden_act hidden_activation activation_function",
    "max_position_embeddings max_seq_len max_sequence_length n_positions",
    "sliding_window sliding_window_size attention_window window_size",
    "rope_theta rope_base rotary_base rotary_emb_base",
    "n_groups ngroups mamba_n_groups mamba_num_groups",
    "eos_token_id eos_token_ids stop_token_ids",
    "stop_strings stop",
    "temperature temp",
    "repetition_penalty repeat_penalty",
)


def check_unread(config: Config, file_name: str, report: Report) -> None:
    """Another spelling of a setting that is absent leaves open what was meant. Other keys transformers ignores too."""
    unknown = []
    for key in config.unread():
        if any(fnmatchcase(key, pattern) for pattern in _HARMLESS):
            continue
        used = config.used()
        twins = _twins(key, list(used))
        if any(used[twin] == config.raw(key) for twin in twins):
            continue
        if twins and not any(twin in config for twin in twins):
            report.differ(f"{file_name} has {key!r}, where this model reads {twins[0]}; rename it or remove it")
        else:
            unknown.append(repr(key))
    if unknown:
        report.warn(f"{file_name} has settings that this model does not read: {listed(unknown)}")


def _twins(key: str, known: list[str]) -> list[str]:
    by_letters = {_letters(name): name for name in known if name != key}
    synonyms = [name for group in map(str.split, _SYNONYMS) if key in group for name in group if name != key]
    near = get_close_matches(_letters(key), by_letters, cutoff=0.9)
    return [name for name in synonyms if name in known] or [by_letters[letters] for letters in near]


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())
