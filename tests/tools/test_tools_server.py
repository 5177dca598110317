"""llama-server, with five slots and prompt reuse, answers as stock does."""

from server_rounds import ask_stock, check_rounds, serve
from tool_runner import N_MAMBA_LAYER


def _check_server(runner, measured):
    with serve(runner, stock=True) as (port, _):
        rounds, expected = ask_stock(port)
    with serve(runner) as (port, outcome):
        agreement = check_rounds(port, rounds, expected)
    measured(f"{agreement}, scans {outcome.paths}, mixers {outcome.mixers}")
    assert list(outcome.paths) == [runner.path]
    assert list(outcome.mixers) == list(runner.expected_mixers(outcome))
    assert outcome.n_taken >= 2 * len(rounds) * N_MAMBA_LAYER
    assert outcome.status == 0


def test_server_answers_as_stock(each_path, measured):
    _check_server(each_path, measured)


def test_server_of_an_older_host(conda, measured):
    _check_server(conda, measured)
