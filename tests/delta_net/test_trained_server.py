"""llama-server gives stock's text for a trained hybrid, as its slots join, leave, are restored and roll back."""

import pytest
from server_rounds import N_SLOT, ask_stock, check_answers, check_rounds, complete, complete_at_once, request, serve
from tool_runner import TEXT, Runner
from trained_model import BOTH_ON, TRAINED, write_with_draft_layer

N_DRAFT = 3
# The draft layer is wrong at once. A repeated pair of tokens drafts before it, and is often right for a while.
DRAFTING = (
    *("--spec-type", "ngram-simple,draft-mtp", "--spec-draft-p-min", 0, "--spec-draft-n-max", N_DRAFT),
    *("--spec-ngram-simple-size-n", 2, "--spec-ngram-simple-size-m", N_DRAFT),
)


@pytest.fixture
def runner(host, variant, tmp_path):
    return Runner(host, "fused" if variant.on_gpu else "cpu", tmp_path, write_with_draft_layer(tmp_path / "model.gguf"))


@pytest.fixture
def serve_ours(runner, variant):
    return lambda *flags: serve(runner, *flags, GGML_SSD_TUNE=0, **variant.settings | BOTH_ON)


def assert_took_everything(outcome, n_prompt, n_step):
    """At least that many ubatches of each kind."""
    paths, declined = outcome.counters["paths"], outcome.counters["declined"]
    assert (list(paths["delta_net"]), list(paths["short_delta_net"])) == (["mixer"], ["recurrent"])
    assert paths["delta_net"]["mixer"] >= n_prompt * TRAINED.n_mixer
    assert paths["short_delta_net"]["recurrent"] >= n_step * TRAINED.n_mixer
    assert (declined.get("delta_net", {}), declined.get("short_delta_net", {}), outcome.status) == ({}, {}, 0)
    return f"{paths['delta_net']}, {paths['short_delta_net']}"


def restored(port, prompt, more):
    """Slot 0 answers, and is saved and erased. Slot 3 is restored from the file, and carries on."""
    first = complete(port, 0, prompt)
    for route in ("/slots/0?action=save", "/slots/0?action=erase", "/slots/3?action=restore"):
        status, answer = request(port, route, {"filename": "slot"})
        assert status == 200, answer
    second = complete(port, 3, prompt + first["tokens"] + more)
    assert second["timings"]["cache_n"] >= len(prompt)
    return [first, second]


def test_slots_join_leave_and_are_restored(runner, serve_ours, tmp_path, measured):
    flags = ("--slot-save-path", tmp_path, "--cache-ram", 0)  # so that only the file can restore a state
    with serve(runner, *flags, stock=True) as (port, _):
        rounds, expected = ask_stock(port)
        texts = rounds[0][2][-200:], rounds[0][3][:80]
        expected_restored = restored(port, *texts)
    with serve_ours(*flags) as (port, outcome):
        agreement = check_rounds(port, rounds, expected)
        restored_agreement = check_answers(expected_restored, restored(port, *texts))
    measured(f"{agreement}; restored: {restored_agreement}; {assert_took_everything(outcome, 5, 50)}")


def test_slots_roll_back_their_drafts(runner, serve_ours, measured):
    def ask(port):
        tokens = request(port, "/tokenize", {"content": TEXT.read_text()})[1]["tokens"]
        return complete_at_once(port, [tokens[900 * slot :][: 100 + 10 * slot] for slot in range(N_SLOT)], 40)

    with serve(runner, stock=True) as (port, _):
        expected = ask(port)
    with serve_ours(*DRAFTING) as (port, outcome):
        answers = ask(port)
    drafted, accepted = (sum(each["timings"][key] for each in answers) for key in ("draft_n", "draft_n_accepted"))
    agreement = check_answers(expected, answers)
    measured(f"{agreement}; {accepted} of {drafted} drafted tokens accepted; {assert_took_everything(outcome, 1, 10)}")
    assert 0 < accepted < drafted
