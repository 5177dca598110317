"""The rule in llama.cpp's own graph of MiniMax-M3.

The scores decide only which pages are attended to. So a token's logits are stock's, unless the rounding of q turns a
near tie. The yardstick is the same weights with every page selected: wrong scores would move the logits as far.
"""

from dataclasses import replace

import numpy as np
import pytest
from host_process import EMULATED, GPU
from llama_script import Script
from small_models import MINIMAX, write_small_model

from ssd_gguf.spec import SPARSE
from ssd_gguf.synth.presets import PRESETS

PRESET = replace(PRESETS["minimax-m3-small"].spec, layers=PRESETS["minimax-m3-small"].spec.layers[:5], n_vocab=1024)
each_variant = pytest.mark.parametrize("variant", [EMULATED.param(), GPU.param()])


def play(player, variant, model, script, setting="1", **options):
    settings = variant.settings | {
        "GGML_SSD_INDEXER": setting,
        "GGML_SSD_ROUTER": "off",
        "GGML_SSD_DECODE_ATTENTION": "off",
        "GGML_SSD_PREFILL_ATTENTION": "off",
    }
    return player.play(model, script, settings, flash_attention=1, n_gpu_layer=99 * variant.on_gpu, **options)


def token_errors(logits, stock):
    """The NMSE of each token."""
    actual, wanted = (np.concatenate(list(each.values())).astype(float) for each in (logits, stock))
    assert np.isfinite(actual).all()
    assert 0.3 < wanted.std() < 3
    return ((actual - wanted) ** 2).sum(axis=1) / (wanted**2).sum(axis=1)


def compare(player, variant, spec, script, n_chain, folder, file_type="f32", **options):
    """`n_chain` counts the parts of a ubatch that belong to one sequence and have more than 64 tokens."""
    unselective = replace(spec, indexer=replace(spec.indexer, n_selected=1024))
    model, dense_model = (
        write_small_model(each, folder / f"{each.indexer.n_selected}.gguf", file_type) for each in (spec, unselective)
    )
    playback = play(player, variant, model, script, **options)
    assert playback.paths("indexer") == {"mma": n_chain * spec.layers.count(SPARSE)}

    dense = token_errors(play(player, variant, dense_model, script, "0", **options).stock, playback.stock)
    ours = token_errors(playback.ours, playback.stock)
    is_sparse = dense > 1e-6
    assert is_sparse.mean() > 0.25, "the selection must leave pages out"
    yardstick = np.median(dense[is_sparse])
    moved = (ours[is_sparse] > yardstick / 20).mean()
    assert np.median(ours[is_sparse]) < yardstick / 100
    assert moved < 0.2
    assert ours.sum() < dense.sum() / 10
    return playback, f"NMSE {ours.mean():.1e}, with every page {dense.mean():.1e}; {moved:.1%} of tokens moved"


def new_script():
    return Script(saves_states=False)


@each_variant
def test_one_sequence(player, variant, tmp_path, measured):
    script = new_script().decode(900).decode(1).decode(30).roll_back(0, 200).decode(100)
    playback, figures = compare(player, variant, MINIMAX, script, 5, tmp_path)
    measured(figures)
    assert playback.declined("indexer") == {"it has 64 tokens or fewer": 2 * MINIMAX.layers.count(SPARSE)}


@each_variant
def test_two_sequences(player, variant, tmp_path, measured):
    """The first ubatch has one of them. The others have 128 tokens of each, at different positions."""
    script = new_script().decode(0, 200).decode(512, 512).decode(128, 128).decode(1, 1)
    _, figures = compare(player, variant, MINIMAX, script, 1 + 2 * 5, tmp_path, n_seq=2)
    measured(figures)


@pytest.mark.parametrize("variant", [GPU.param()])
def test_the_preset(player, variant, tmp_path, measured):
    script = new_script().decode(1024).decode(1024).decode(1024).decode(1024)
    _, figures = compare(player, variant, PRESET, script, 8, tmp_path, "f16", n_ubatch=512, n_ctx_seq=4096)
    measured(figures)


@each_variant
def test_the_setting_at_0_leaves_the_logits_as_they_are(player, variant, tmp_path):
    playback = play(player, variant, write_small_model(MINIMAX, tmp_path / "m.gguf"), new_script().decode(520), "0")
    assert not playback.paths("indexer")
    assert playback.worst_nmse() == 0
