import functools
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from emulated import emulated_library_path
from llama_session import Session, TimeLimit, build
from small_models import OTHER_SPECS, SPECS, write_small_model

from ggml_ssd import library
from ggml_ssd.hosts import Host
from ssd_gguf.spec import Experts

GPU_SECONDS, POSED_SECONDS = 60, 180  # for each test

_MOE = replace(OTHER_SPECS["gpt-oss"], experts=Experts(n_expert=8, n_used=2, n_ff=128, n_ff_shared=0))
_SPECS = {
    "moe": _MOE,
    "sparse": replace(_MOE, experts=replace(_MOE.experts, n_expert=64, n_used=1, n_ff=32)),
    "dense": replace(SPECS["nemotron-h"], layers="M-*-*-*-"),
    "hybrid": OTHER_SPECS["qwen35"],
}


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The last layer of each gets only the tokens that have logits."""
    folder = tmp_path_factory.mktemp("uploads")
    return functools.cache(lambda name: write_small_model(_SPECS[name], folder / f"{name}.gguf"))


@pytest.fixture(scope="session")
def program_for(tmp_path_factory):
    return functools.cache(lambda host: build(host, tmp_path_factory.mktemp("session")))


@dataclass
class Machine:
    """A host with cards: real ones, or posed ones in a machine that the test describes."""

    host: Host
    program: Path
    root: Path | None  # None for the real machine
    limit: TimeLimit

    def set_memory(self, available_kib, total_kib=64 << 20):
        (self.root / "proc").mkdir(exist_ok=True)
        (self.root / "proc/meminfo").write_text(f"MemTotal: {total_kib} kB\nMemAvailable: {available_kib} kB\n")

    def start(self, uploads="on", n_card=1, **settings):
        environment = self.host.environment() | {"GGML_SSD_UPLOADS": uploads, "GGML_SSD_LOG": "quiet"}
        environment |= {f"GGML_SSD_{name.upper()}": str(value) for name, value in settings.items()}
        if not self.root:
            environment |= {"GGML_CUDA_DEVICES": str(n_card)}
            return Session(self.limit, self.program, environment, library.library_path())
        rules = ("SCAN", "PROJECTION", "EXPERTS", "DELTA_NET", "SHORT_DELTA_NET", "DECODE_ATTENTION")
        environment |= {f"GGML_SSD_{rule}": "off" for rule in (*rules, "PREFILL_ATTENTION")}  # they are slow there
        environment |= {"CUDA_VISIBLE_DEVICES": "", "GGML_SSD_MACHINE": str(self.root)}
        return Session(self.limit, self.program, environment, emulated_library_path(), n_card)

    def compare(self, play, uploads="on", **settings):
        """Plays with uploads off and on, and requires the same results. Returns the counters and the warnings."""
        with self.start("off", **settings) as session:
            expected = play(session)
            assert not session.counts()
        with self.start(uploads, **settings) as session:
            assert play(session) == expected
            return session.counts(), session.warnings()


@pytest.fixture
def posed_in(request, program_for, tmp_path):
    def posed_in(host):
        machine = Machine(host, program_for(host), tmp_path, TimeLimit(request.node.name, POSED_SECONDS))
        machine.set_memory(available_kib=32 << 20)
        return machine

    return posed_in


@pytest.fixture
def posed(posed_in, host):
    return posed_in(host)


@pytest.fixture(params=["posed", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request, posed, host, program_for):
    if request.param == "posed":
        return posed
    return Machine(host, program_for(host), None, TimeLimit(request.node.name, GPU_SECONDS))
