"""Hosts: the unmodified llama.cpp builds that load the backend."""

from ggml_ssd.hosts.find import find_host
from ggml_ssd.hosts.host import Host

__all__ = ["Host", "find_host"]
