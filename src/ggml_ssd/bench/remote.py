"""An object in a process of its own, which can have other settings, and may crash without taking this one down."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from ggml_ssd.errors import UserError
from ggml_ssd.hosts.host import describe_exit

_Held = TypeVar("_Held")
_Result = TypeVar("_Result")
_Given = ParamSpec("_Given")


class Remote(Generic[_Held]):
    """`make`, each method and its arguments are pickled. Use it in a `with`."""

    def __init__(self, name: str, make: Callable[[], _Held], settings: Mapping[str, str]) -> None:
        self._name = name
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **settings},  # BLAS's threads spin while they wait
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for this process, which then stops the others
            )
        self._send(make)

    def __enter__(self) -> "Remote[_Held]":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._connection.close()
        self._process.wait()

    def call(
        self, method: Callable[Concatenate[_Held, _Given], _Result], *arguments: _Given.args, **keywords: _Given.kwargs
    ) -> Callable[[], _Result]:
        """Starts the call, and gives a function that waits for its result or raises its `UserError`."""
        self._send((method, arguments, keywords))
        return self._receive

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `_receive` reports it
            self._connection.send(message)

    def _receive(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            end = describe_exit(self._process.wait())
            raise UserError(f"the process that measures `{self._name}` stopped: {end}") from None
        if isinstance(answer, UserError):
            raise answer
        return answer


def _serve(connection: Connection) -> None:
    held = connection.recv()()
    while True:
        method, arguments, keywords = connection.recv()
        try:
            connection.send(method(held, *arguments, **keywords))
        except UserError as error:
            connection.send(UserError(str(error)))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        _serve(Connection(int(sys.argv[1])))
