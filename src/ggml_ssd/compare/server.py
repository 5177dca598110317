"""Starts a llama-server on a free loopback port, and sees that it ends."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ggml_ssd.compare.client import LOOPBACK, Client, NoAnswerError
from ggml_ssd.compare.flags import SITE_VARIABLES, scrubbed
from ggml_ssd.hosts import Host, oom_killer
from ggml_ssd.hosts.host import ToolError

NAME = "llama-server"
_GRACE_SECONDS = 10


@contextlib.contextmanager
def serving(
    host: Host, model: Path, flags: Sequence[str], environment: Mapping[str, str], label: str
) -> Iterator[Client]:
    """If the server ends before the block does, the error has `label` and the cause from its log."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    key = secrets.token_hex(16)  # so that the machine's other users cannot reach it
    variables = {name: text for name, text in environment.items() if name not in SITE_VARIABLES}
    n_kill = oom_killer.kill_count()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            [*host.command(NAME), "-m", str(model), "--host", LOOPBACK, "--port", str(port), *flags],
            env=variables | {"LLAMA_API_KEY": key},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # a group to stop, in case the program is a script around the server
        )
        try:
            client = Client(port, key, process.pid)
            while not client.is_ready():
                if process.poll() is not None:
                    raise NoAnswerError
                time.sleep(0.05)
            yield client
        except NoAnswerError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            if (status := process.returncode) is None:
                raise
            log.seek(0)
            for_memory = status == -signal.SIGKILL and oom_killer.kill_count() > n_kill
            text = scrubbed(log.read(), flags)
            raise ToolError(f"{NAME} ({label})", status, text, killed_for_memory=for_memory) from None
        except BaseException:
            _signal(process, signal.SIGKILL)  # asked politely, it would first finish its batch
            raise
        finally:
            _stop(process)


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The backend writes its last counters as the server exits."""
    try:
        _signal(process, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        _signal(process, signal.SIGKILL)
        process.wait()
