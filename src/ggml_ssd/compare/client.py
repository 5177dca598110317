"""The requests that a comparison makes of its server."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ggml_ssd.errors import UserError

LOOPBACK = "127.0.0.1"

Arrivals = list[tuple[float, int]]  # when each piece of an answer came, and how many tokens there were by then


class NoAnswerError(UserError):
    def __init__(self) -> None:
        super().__init__("llama-server stopped answering")


def _refusal(text: bytes) -> UserError:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        text = str(json.loads(text)["error"]["message"]).encode()
    return UserError(f"llama-server refused a request: {text.decode(errors='replace'):.300}")


@dataclass(frozen=True)
class Client:
    port: int
    key: str
    pid: int

    @contextlib.contextmanager
    def _request(self, path: str, body: object = None, timeout: float | None = None) -> Iterator[Any]:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        try:
            with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=timeout)) as connection:
                connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                if response.status != http.client.OK:
                    raise _refusal(response.read())
                yield response
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise NoAnswerError from error

    def ask(self, path: str, body: object = None) -> Any:
        with self._request(path, body) as response:
            return json.loads(response.read().decode(errors="replace"))

    def is_ready(self) -> bool:
        with contextlib.suppress(UserError), self._request("/health", timeout=5):
            return True
        return False

    def complete(self, prompt: list[int], n_token: int, **options: object) -> list[tuple[float, dict[str, Any]]]:
        """The answer's events, each with the time at which it came. No cache shortens the prompt."""
        body = {"prompt": prompt, "n_predict": n_token, "ignore_eos": True, "cache_prompt": False, "stream": True}
        with self._request("/completion", body | options) as response:
            lines = [(time.perf_counter(), line[6:]) for line in response if line.startswith(b"data: ")]
            events = [(when, json.loads(line.decode(errors="replace"))) for when, line in lines]
        if events and "error" in events[-1][1]:
            raise _refusal(lines[-1][1])
        if not (events and events[-1][1].get("stop")):
            raise NoAnswerError
        return events

    def complete_all(self, prompts: Sequence[list[int]], n_tokens: Sequence[int], seed: int) -> list[Arrivals]:
        """Sends the prompts at once."""
        pool = ThreadPoolExecutor(len(prompts))
        try:
            answers = list(pool.map(lambda prompt, n: self.complete(prompt, n, seed=seed), prompts, n_tokens))
        finally:
            pool.shutdown(wait=False)  # after Ctrl-C, the threads end when the server does
        # The last event repeats the count, unless no token made a whole character.
        return [
            [(when, event.get("tokens_predicted", 0)) for when, event in answer[:-1] or answer] for answer in answers
        ]
