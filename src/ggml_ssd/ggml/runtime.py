"""A host's ggml in this process, and its backend instances."""

import atexit
import ctypes
import os
import sys

from ggml_ssd import library
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import binding
from ggml_ssd.hosts import Host
from ggml_ssd.hosts.probe import attach_problem, load_backend

_LOG_ERROR = 4


def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


_LOGGER = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_log_errors)


class Backend:
    """One instance of a host's device."""

    def __init__(self, api: ctypes.CDLL, device: int, n_thread: int | None) -> None:
        self.api = api
        self.description: str = api.ggml_backend_dev_description(device).decode().strip()
        self.handle: int | None = api.ggml_backend_dev_init(device, None)
        if not self.handle:
            raise UserError(f"the host could not start {self.description}")
        registry = api.ggml_backend_dev_backend_reg(device)
        if n_thread and (setter := api.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads")):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(setter)(self.handle, n_thread)

    def synchronize(self) -> None:
        self.api.ggml_backend_synchronize(self.handle)

    def close(self) -> None:
        self.api.ggml_backend_free(self.handle)
        self.handle = None


class Ggml:
    """A process can hold one host only, and cannot unload it."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.api = binding.load(host)
        self._attached = False
        # Loading a host's plug-ins also loads the one that this variable names, which would leave no stock to compare.
        named = os.environ.pop("GGML_BACKEND_PATH", None)
        try:
            self.api.ggml_backend_load_all_from_path(os.fsencode(host.bin_dir))
            if not self.api.ggml_backend_dev_count():
                self.api.ggml_backend_load_all()
        finally:
            if named is not None:
                os.environ["GGML_BACKEND_PATH"] = named

    def log_only_errors(self) -> None:
        self.api.ggml_log_set(_LOGGER, None)
        atexit.register(self.api.ggml_log_set, None, None)

    def stock(self, device: str, n_thread: int | None = None) -> Backend:
        """An instance of "CPU" or "CUDA0" as the host made it. It stays so after the backend has attached."""
        if self._attached:
            raise RuntimeError("stock backends must be made before the first of ours")
        return self._backend(device, n_thread)

    def ours(self, device: str, n_thread: int | None = None) -> Backend:
        """An instance with the backend attached."""
        if not self._attached:
            library.describe()  # holds the library open, and its reason with it, if the host refuses it
            if not load_backend(self.api):
                raise UserError(f"the backend does not attach to the host: {attach_problem(library.describe())}")
            self._attached = True
        return self._backend(device, n_thread)

    def _backend(self, name: str, n_thread: int | None) -> Backend:
        if not (device := self.api.ggml_backend_dev_by_name(name.encode())):
            raise UserError(f"the llama.cpp in {self.host.bin_dir} has no {name} device")
        return Backend(self.api, device, n_thread)
