"""What the manual of 0.2.0 shows keeps working: its programs, its names and its command lines."""

import hashlib
import inspect
import pkgutil
import re
import shlex
from pathlib import Path

import pytest

from ggml_ssd import cli, ops

DOCS = Path(__file__).parents[2] / "docs"
COMMANDS = Path(__file__).with_name("commands.txt").read_text().splitlines()

# The tests of each page run its programs. To change one of these, first keep its text in a test that runs it.
PROGRAMS = {
    "api.md": ["6cafc96cf895", "2a4b86f0324d", "3cf3175ef4f0", "2a123ad56d4f", "fc04d1e9e966", "1bbd4b23b367"],
    "running.md": ["987e57e6d1f4"],
    "internals/attention.md": ["a1a3eee16605"],
    "internals/indexer.md": ["c2128709b248"],
}

# The parameters that each one begins with. The manual leaves them to the docstrings.
CALLS = {
    "ggml_ssd:enable": "",
    "ggml_ssd:scan": "x dt A B C state ids cu_seqlens n_snapshot path precision out state_out scratch n_thread gate",
    "ggml_ssd:decode_attention": "q k v lengths kv_rows page_table mask sinks causal window scale soft_cap max_bias "
    "n_split out scratch",
    "ggml_ssd:index_pages": "q keys cu_queries lengths page_table max_keys plan scores select out scratch check",
    "ggml_ssd:mamba_chunk_scan_combined": "x dt A B C chunk_size D z dt_bias initial_states seq_idx cu_seqlens "
    "dt_softplus dt_limit return_final_states return_varlen_states",
    "ggml_ssd.library:stats": "",
    "ggml_ssd.ops:AttentionCosts": "block combine_wave combine_floor least_tiles any_split",
    "ggml_ssd.ops:AttentionShape": "n_head n_kv_head n_key n_query n_seq causal window",
    "ggml_ssd.ops:Device": "compute_capability n_processor shared_bytes",
    "ggml_ssd.ops:Device.cpu": "n_thread",
    "ggml_ssd.ops:Device.cuda": "ordinal",
    "ggml_ssd.ops:IndexShape": "n_token n_head max_keys n_seq dtype own_scores",
    "ggml_ssd.ops:Shape": "n_head head_dim n_group d_state n_token n_seq n_snapshot ragged",
    "ggml_ssd.ops:plan": "shape device path precision",
    "ggml_ssd.ops:plan_attention": "shape device n_split costs",
    "ggml_ssd.ops:plan_index": "shape device run_pages",
}


@pytest.mark.parametrize("page", PROGRAMS)
def test_the_programs_are_unchanged(page):
    found = re.findall(r"```(?:python|c)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert set(PROGRAMS[page]) <= {hashlib.sha256(text.encode()).hexdigest()[:12] for text in found}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_its_parameters_and_any_new_one_is_optional(name):
    then, now = CALLS[name].split(), list(inspect.signature(pkgutil.resolve_name(name)).parameters.values())
    assert [each.name for each in now[: len(then)]] == then
    assert all(each.default is not each.empty for each in now[len(then) :])


@pytest.mark.parametrize("name", ["ArgumentError", "LibraryError", "UnsupportedError"])
def test_the_exceptions(name):
    assert issubclass(getattr(ops, name), Exception)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_line_is_still_understood(line):
    args, unknown = cli.build_parser().parse_known_args(words := shlex.split(line))
    assert (args.run_command.__module__, unknown) == (f"ggml_ssd.commands.{words[0]}", [])
