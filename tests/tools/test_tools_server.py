"""llama-server, with five slots and prompt reuse, answers as stock does."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

from tool_runner import N_MAMBA_LAYER, TEXT, TIMEOUT, wait_until

N_SLOT = 5
N_PREDICT = 12

# In nats. How the server batches its requests depends on their timing, which moves stock's own answers too.
LOGPROB_TOLERANCE = 0.05


def _request(port, route, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    try:
        connection.request("GET" if body is None else "POST", route, None if body is None else json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def _complete_at_once(port, prompts):
    def complete(slot):
        body = {"prompt": prompts[slot], "id_slot": slot, "n_predict": N_PREDICT, "temperature": 0, "n_probs": 5}
        status, answer = _request(port, "/completion", body | {"ignore_eos": True, "return_tokens": True})
        assert status == 200, answer
        return answer

    with ThreadPoolExecutor(N_SLOT) as pool:
        return list(pool.map(complete, range(N_SLOT)))


def _serve(runner, stock):
    flags = ("--parallel", N_SLOT, "-c", 2048 * N_SLOT, "-b", 4096, "-ub", 1024)
    return runner.serve("llama-server", *runner.model_flags, *flags, stock=stock)


def _ask_stock(port):
    """Three rounds of prompts, and their answers: new ones, the same carried on, and one in every slot."""
    tokens = _request(port, "/tokenize", {"content": TEXT.read_text()})[1]["tokens"]
    first = [tokens[1500 * slot :][:length] for slot, length in enumerate((500, 700, 900, 333, 129))]
    answers = _complete_at_once(port, first)
    second = [
        first[slot] + answers[slot]["tokens"] + tokens[8000 + 300 * slot :][: 150 + 37 * slot] for slot in range(N_SLOT)
    ]
    answers += _complete_at_once(port, second)
    third = [first[1]] * N_SLOT
    return [first, second, third], answers + _complete_at_once(port, third)


def _differences(expected, answer):
    """Of each token's log-probability, and the best's, until the answers part. They may part only at a near tie."""
    assert len(expected["tokens"]) == len(answer["tokens"]) == N_PREDICT
    for theirs, ours in zip(expected["completion_probabilities"], answer["completion_probabilities"], strict=True):
        candidates = {each["id"]: each["logprob"] for each in theirs["top_logprobs"]}
        assert ours["id"] in candidates
        yield max(abs(ours["logprob"] - candidates[ours["id"]]), abs(ours["logprob"] - theirs["logprob"]))
        if ours["id"] != theirs["id"]:
            return


def _check_server(runner, measured):
    with _serve(runner, stock=True) as (port, _):
        wait_until(lambda: _request(port, "/health")[0] == 200)
        rounds, expected = _ask_stock(port)
    with _serve(runner, stock=False) as (port, outcome):
        wait_until(lambda: _request(port, "/health")[0] == 200)
        answers = [answer for prompts in rounds for answer in _complete_at_once(port, prompts)]

    pairs = list(zip(expected, answers, strict=True))
    differences = [difference for pair in pairs for difference in _differences(*pair)]
    n_same = sum(theirs["tokens"] == ours["tokens"] for theirs, ours in pairs)
    reused = [answer["timings"]["cache_n"] for answer in answers[N_SLOT : 2 * N_SLOT]]
    measured(
        f"{n_same} of {len(pairs)} answers identical, log-probabilities within {max(differences):.1e}, "
        f"tokens reused {reused}, scans {outcome.paths}, mixers {outcome.mixers}"
    )
    assert list(outcome.paths) == [runner.path]
    assert list(outcome.mixers) == list(runner.expected_mixers(outcome))
    assert outcome.n_taken >= 2 * len(rounds) * N_MAMBA_LAYER
    assert all(difference < LOGPROB_TOLERANCE for difference in differences)
    for slot, n_reused in enumerate(reused):
        if answers[slot]["tokens"] == expected[slot]["tokens"]:  # the second prompt holds stock's answer
            assert n_reused >= len(rounds[0][slot])
    assert any(reused)
    assert outcome.status == 0


def test_server_answers_as_stock(each_path, measured):
    _check_server(each_path, measured)


def test_server_of_an_older_host(conda, measured):
    _check_server(conda, measured)
