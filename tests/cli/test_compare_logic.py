"""The arithmetic and the verdicts of `ggml-ssd compare`, on figures that are made up."""

import pytest

from ggml_ssd.compare import flags
from ggml_ssd.compare.agreement import Prediction, judge
from ggml_ssd.compare.report import table
from ggml_ssd.compare.results import Comparison, Side, Trial
from ggml_ssd.compare.trials import candidates
from ggml_ssd.compare.workload import Timing, Workload, fit, timing_of

USAGE = "-bs,   --backend-sampling  on\n--spec-draft-n-max N  tokens to draft (default: 3)\n"


def timing(*slots):
    return timing_of(-1, 70, [[(when, count) for count, when in enumerate(slot, 1)] for slot in slots])


def side(*turns):
    """Each start is a prompt speed and a generation speed."""
    return Side([[[Timing(1, prompt + i, generation + i) for i in (-1, 0, 1)]] for prompt, generation in turns])


def test_slots_are_timed_only_while_all_are_generating():
    early = [*range(100), *range(100, 200, 4)]  # fast while it is alone
    late = [*range(100, 200, 2), *range(200, 300)]
    assert timing(early, late).generation == pytest.approx(1 / 4 + 1 / 2)
    assert timing(range(20), range(20, 40)).generation is None


def test_the_warm_up_is_not_timed():
    assert timing([0, 50, *range(100, 140, 2)]).generation == pytest.approx(1 / 2)


def test_the_wait_is_the_mean_and_the_prompts_end_with_the_last():
    assert timing(range(2, 50), range(6, 50))[:2] == (5, 10)


@pytest.mark.parametrize(
    ("speed", "n_context", "sizes"), [(3, 8192, (16, 4)), (100, 8192, (256, 100)), (1e6, 512, (256, 128))]
)
def test_the_sizes_follow_the_speed_and_the_context(monkeypatch, speed, n_context, sizes):
    class Tokenizer:
        def ask(self, path, body):
            return {"tokens": [1, 2]}

    monkeypatch.setattr(Workload, "time", lambda _, client, lengths, seed: Timing(lengths[0] / speed, speed, speed))
    workload = fit(Tokenizer(), n_context, [], None, 1)
    assert (workload.rounds[0][0], workload.n_token) == sizes


@pytest.mark.parametrize(
    ("first", "agrees", "n_prediction"),
    [
        (Prediction(1, {1: -0.7, 2: -0.71}), True, 2),
        (Prediction(2, {1: -0.71, 2: -0.7}), True, 1),  # a near tie, after which the texts differ
        (Prediction(2, {1: -3, 2: -0.1}), False, 1),
        (Prediction(3, {3: -0.1}), False, 1),
        (Prediction(1, {1: None}), False, 2),
        (Prediction(2, {}), None, 1),
    ],
)
def test_agreement(first, agrees, n_prediction):
    stock = Prediction(1, {1: -0.7, 2: -0.71})
    found = judge([[stock, stock]], [[first, stock]])
    assert (found.agrees, found.n_prediction) == (agrees, n_prediction)


@pytest.mark.parametrize(("token", "logprob", "agrees"), [(7, -0.7, True), (8, -0.7, True), (7, -2, False)])
def test_agreement_where_a_draft_was_accepted_by_chance(token, logprob, agrees):
    assert judge([[Prediction(7, {1: -0.7})]], [[Prediction(token, {1: logprob})]]).agrees is agrees


@pytest.mark.parametrize(
    ("turns", "is_advised"),
    [
        ([(150, 100), (150, 100)], True),
        ([(150, 100)], False),  # never confirmed
        ([(105, 100), (105, 100)], False),  # less than two starts of the same server differ by
        ([(150, 50), (150, 50)], False),  # at generation's cost
    ],
)
def test_advice_is_beyond_the_noise(turns, is_advised):
    ours, trial = side((96, 100), (104, 100)), Trial(["-ub", "2048"], "prompt", side(*turns))
    about = dict.fromkeys(("model", "llama_cpp", "gpus", "variables"), "")
    result = Comparison(about, [], Workload([1], [[9]], 9), ours, ours, judge([], []), [trial], [])
    assert table(result).below[-1].startswith("Add -ub 2048: prompt +50.0%" if is_advised else "No flag")


@pytest.mark.parametrize(
    ("given", "n_prompt", "tried"),
    [
        ("", 4096, ["-ub 2048", "-bs"]),
        ("-bs", 512, []),
        ("-bs -b 256", 512, ["-ub 2048 -b 2048"]),
        ("-bs -ub 2048 --spec-type draft-mtp", 4096, ["--spec-draft-n-max 6", "--spec-draft-n-max 2"]),
        ("-bs -md d.gguf --spec-draft-n-max 1", 16, ["--spec-draft-n-max 2"]),
    ],
)
def test_the_flags_that_are_tried(given, n_prompt, tried):
    assert [" ".join(trial.flags) for trial in candidates(given.split(), USAGE, n_prompt)] == tried


def test_a_log_loses_its_secrets():
    assert flags.scrubbed("error: --hf-token=abc", ["--hf-token=abc"]) == "error: --hf-token=(hidden)"
