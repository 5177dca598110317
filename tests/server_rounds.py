"""Rounds of requests to a llama-server with five slots, and how its answers are held to stock's."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

from tool_runner import TEXT, TIMEOUT, wait_until

N_SLOT = 5
N_PREDICT = 12

# In nats. How the server batches its requests depends on their timing, which moves stock's own answers too.
LOGPROB_TOLERANCE = 0.05


def request(port, route, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    try:
        connection.request("GET" if body is None else "POST", route, None if body is None else json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def complete(port, slot, prompt, n_predict=N_PREDICT):
    body = {"prompt": prompt, "id_slot": slot, "n_predict": n_predict, "temperature": 0, "n_probs": 5}
    status, answer = request(port, "/completion", body | {"ignore_eos": True, "return_tokens": True})
    assert status == 200, answer
    assert len(answer["tokens"]) == n_predict
    return answer


def complete_at_once(port, prompts, n_predict=N_PREDICT):
    with ThreadPoolExecutor(N_SLOT) as pool:
        return list(pool.map(lambda slot: complete(port, slot, prompts[slot], n_predict), range(N_SLOT)))


@contextlib.contextmanager
def serve(runner, *flags, **options):
    flags += ("--parallel", N_SLOT, "-c", 2048 * N_SLOT, "-b", 4096, "-ub", 1024)
    with runner.serve("llama-server", *runner.model_flags, *flags, **options) as (port, outcome):
        wait_until(lambda: request(port, "/health")[0] == 200)
        yield port, outcome


def ask_stock(port):
    """Three rounds of prompts, and their answers: new ones, the same carried on, and one in every slot."""
    tokens = request(port, "/tokenize", {"content": TEXT.read_text()})[1]["tokens"]
    first = [tokens[1500 * slot :][:length] for slot, length in enumerate((500, 700, 900, 333, 129))]
    answers = complete_at_once(port, first)
    second = [
        first[slot] + answers[slot]["tokens"] + tokens[8000 + 300 * slot :][: 150 + 37 * slot] for slot in range(N_SLOT)
    ]
    answers += complete_at_once(port, second)
    third = [first[1]] * N_SLOT
    return [first, second, third], answers + complete_at_once(port, third)


def _differences(expected, answer):
    """Of each token's log-probability, and the best's, until the answers part. They may part only at a near tie."""
    for theirs, ours in zip(expected["completion_probabilities"], answer["completion_probabilities"], strict=True):
        candidates = {each["id"]: each["logprob"] for each in theirs["top_logprobs"]}
        assert ours["id"] in candidates
        yield max(abs(ours["logprob"] - candidates[ours["id"]]), abs(ours["logprob"] - theirs["logprob"]))
        if ours["id"] != theirs["id"]:
            return


def check_answers(expected, answers):
    """Returns their agreement in words."""
    pairs = list(zip(expected, answers, strict=True))
    differences = [difference for pair in pairs for difference in _differences(*pair)]
    assert all(difference < LOGPROB_TOLERANCE for difference in differences), max(differences)
    n_same = sum(theirs["tokens"] == ours["tokens"] for theirs, ours in pairs)
    return f"{n_same} of {len(pairs)} answers identical, log-probabilities within {max(differences):.1e}"


def check_rounds(port, rounds, expected):
    """Asks what `ask_stock` did. The second round must reuse the first one's states."""
    answers = [answer for prompts in rounds for answer in complete_at_once(port, prompts)]
    reused = [answer["timings"]["cache_n"] for answer in answers[N_SLOT : 2 * N_SLOT]]
    for slot, n_reused in enumerate(reused):
        if answers[slot]["tokens"] == expected[slot]["tokens"]:  # the second prompt holds stock's answer
            assert n_reused >= len(rounds[0][slot])
    assert any(reused)
    return f"{check_answers(expected, answers)}, tokens reused {reused}"
