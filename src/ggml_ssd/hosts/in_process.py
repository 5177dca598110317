"""Attaches the backend to llama-cpp-python, which does not read GGML_BACKEND_PATH."""

import functools

from ggml_ssd.errors import UserError


@functools.cache
def enable() -> bool:
    """Attaches the backend to llama-cpp-python in this process, for every `Llama` made from now on.

    Returns whether it attached. If not, the models run as stock, and unless GGML_SSD=0 asked for that, one line on
    stderr says why. Further calls do nothing.
    """
    from ggml_ssd.hosts.probe import load_backend

    try:
        from llama_cpp import llama_cpp
    except ModuleNotFoundError as error:
        raise UserError(f"enable() needs llama-cpp-python: {error}") from error
    llama_cpp.llama_backend_init()  # it loads the host's own plug-ins only while no backend is registered
    return load_backend(llama_cpp._lib)
