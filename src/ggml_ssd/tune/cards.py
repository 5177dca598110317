"""The kinds of card that a host can use, and whose record each has."""

from dataclasses import dataclass
from pathlib import Path

from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host, cache
from ggml_ssd.hosts.probe import probe_attached
from ggml_ssd.interop.device import Device
from ggml_ssd.spec.jobs import Card
from ggml_ssd.tune import record


@dataclass(frozen=True)
class HostCard:
    card: Card  # with the compute capability that its kernels were built for
    device: str  # the host's name for the first card of the kind
    library_version: str
    host_version: str
    # These are the backend's word, from all the records that it reads.
    is_tuned: bool = False  # for this build of ggml-ssd, with any host
    wrong_rules: frozenset[str] = frozenset()

    @property
    def record_file(self) -> Path:
        """ggml/src/runtime/tuning.cpp makes the same name."""
        parts = (self.card.name, self.library_version, f"sm{self.card.compute_capability}", self.host_version)
        return cache.tuning_dir() / ".".join([*map(record.in_file_name, parts), "txt"])


def find_cards(host: Host) -> list[HostCard]:
    found = probe_attached(host)
    cuda, devices = found["cuda"], {each["name"] for each in found["host"]["devices"]}
    if not cuda["gpus"]:
        raise UserError(f"there is nothing to tune without a GPU: {cuda['problem'] or 'no CUDA device'}")
    tunings = {each["name"]: (each["knows_this_build"], frozenset(each["wrong"])) for each in found["host"]["cards"]}
    cards: dict[str, HostCard] = {}
    for ordinal, gpu in enumerate(cuda["gpus"]):
        name, device = gpu["name"], f"CUDA{ordinal}"
        if device not in devices:
            raise UserError(f"the llama.cpp in {host.bin_dir} has no {device} device")
        if name not in cards:
            card = Card(name, Device.cuda(ordinal).compute_capability)
            cards[name] = HostCard(card, device, found["version"], found["host"]["version"], *tunings.get(name, ()))
    return list(cards.values())
