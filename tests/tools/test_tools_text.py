"""llama-cli and llama-perplexity give stock's results with the backend."""

import re

import pytest
from tool_runner import LONG, N_MAMBA_LAYER, PERPLEXITY_TOLERANCE, SHORT, TEXT

WITH_AND_WITHOUT_MIXER = pytest.mark.parametrize("mixer", [1, 0], ids=["mixer", "scan"])


def _words(text):
    return re.findall(r"[a-z]+", text.lower())


def _continuation(runner, tmp_path, stock):
    text = TEXT.read_text()
    prompt = tmp_path / "prompt.txt"
    prompt.write_text(text[: text.index(" said", 8000)])
    flags = ("-c", 4096, "-n", 48, "--temp", 0, "--single-turn", "--simple-io", "--ignore-eos")
    outcome = runner.run("llama-cli", *runner.model_flags, "-f", prompt, *flags, stock=stock)
    # It echoes the start of the prompt, then answers, then gives its timings.
    answer = re.search(r"\(truncated\)(.*)\[ Prompt:", outcome.stdout, re.DOTALL)
    assert answer, outcome.stdout
    return " ".join(answer[1].split()), outcome


def _check_continuation(runner, tmp_path, measured):
    expected, _ = _continuation(runner, tmp_path, stock=True)
    answer, outcome = _continuation(runner, tmp_path, stock=False)
    measured(f"{outcome.paths}, {'the same as stock' if answer == expected else f'stock {expected!r}'}: {answer!r}")
    assert list(outcome.paths) == [runner.path]
    assert outcome.mixers == runner.expected_mixers(outcome)
    assert outcome.n_taken >= 5 * N_MAMBA_LAYER  # the prompt fills five ubatches
    words, known = _words(answer), set(_words(TEXT.read_text()))
    assert len(set(words)) >= 8
    assert sum(word in known for word in words) >= 0.75 * len(words)
    assert words[:3] == _words(expected)[:3]  # later on, a near tie may rightly fall either way


def _check_perplexity(runner, mixer, measured):
    stock, ours = runner.stock_perplexity(*LONG), runner.perplexity(*LONG, GGML_SSD_MIXER=mixer)
    measured(f"stock {stock}, ours {ours.perplexity}, {ours.perplexity / stock - 1:+.4%}, {ours.paths}")
    assert ours.paths == {runner.path: 8 * N_MAMBA_LAYER}
    assert ours.mixers == (runner.expected_mixers(ours) if mixer else {})
    assert ours.perplexity == pytest.approx(stock, rel=PERPLEXITY_TOLERANCE)
    assert stock < 100  # of 1024 tokens: the model is a trained one
    assert not ours.backend_lines


def test_cli_continues_a_long_prompt(each_path, tmp_path, measured):
    _check_continuation(each_path, tmp_path, measured)


@WITH_AND_WITHOUT_MIXER
def test_perplexity_is_stocks(each_path, mixer, measured):
    _check_perplexity(each_path, mixer, measured)


def test_cli_of_an_older_host(conda, tmp_path, measured):
    _check_continuation(conda, tmp_path, measured)


@WITH_AND_WITHOUT_MIXER
def test_perplexity_of_an_older_host(conda, mixer, measured):
    _check_perplexity(conda, mixer, measured)


def test_perplexity_shows_a_wrong_kernel(cpu, faulty_library, measured):
    wrong = cpu.perplexity(*SHORT, GGML_SSD_LIBRARY=faulty_library, GGML_SSD_FAULT="kernel")
    measured(f"stock {cpu.stock_perplexity(*SHORT)}, wrong kernel {wrong.perplexity}")
    assert wrong.n_taken == N_MAMBA_LAYER
    assert wrong.perplexity != pytest.approx(cpu.stock_perplexity(*SHORT), rel=PERPLEXITY_TOLERANCE)


@pytest.mark.gpu
def test_perplexity_with_every_rule_at_its_default(gpu, measured):
    stock, ours = gpu.stock_perplexity(*LONG), gpu.perplexity(*LONG, GGML_SSD_SCAN="auto", GGML_SSD_PROJECTION="auto")
    measured(f"stock {stock}, ours {ours.perplexity}, {ours.perplexity / stock - 1:+.4%}, {ours.counters['paths']}")
    assert ours.paths == ours.mixers == {"fused": 8 * N_MAMBA_LAYER}
    assert ours.perplexity == pytest.approx(stock, rel=PERPLEXITY_TOLERANCE)


@pytest.mark.gpu
def test_layers_split_between_cpu_and_gpu(gpu, measured):
    flags = (*LONG, "-ngl", 3, "--no-op-offload")
    stock, ours = gpu.stock_perplexity(*flags), gpu.perplexity(*flags)
    measured(f"stock {stock}, ours {ours.perplexity}, {ours.paths}")
    assert set(ours.paths) == {"cpu", "fused"}
    assert ours.perplexity == pytest.approx(stock, rel=PERPLEXITY_TOLERANCE)
