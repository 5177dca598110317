"""Checks the code of other generations of card on this one, from libraries that hold only their PTX."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ggml_ssd.check.runner import Run
from ggml_ssd.errors import UserError
from ggml_ssd.interop.device import SHARED_KIB, Device
from ggml_ssd.library import LIBRARY_NAME
from ggml_ssd.spec import Spec
from ggml_ssd.spec.jobs import HOPPER, Card, Case, Job
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Measured, refuse

# Each library's compute capability, and that of its PTX. An RTX 5090's and a DGX Spark's is Hopper's without wgmma.
CAPABILITIES = {75: 75, 80: 80, 86: 86, 89: 89, 120: HOPPER, 121: HOPPER}
CAVEAT = "This shows the results of other cards' code, with their limits on shared memory. It says nothing of speed."


def _poses_as(capability: int, _: Place) -> Measured:
    found = Device.cuda(0)
    facts = f"compute capability {found.compute_capability} and {found.shared_bytes >> 10} KiB of shared memory"
    is_older = found.compute_capability == capability and found.shared_bytes <= SHARED_KIB[capability] << 10
    refuse(None if is_older else f"the library plans for {facts}")
    return Measured(0, detail=facts)


def runs_for(folder: Path, card: Card, specs: Mapping[str, Spec]) -> list[Run]:
    """Those of each generation whose code `card` can run. Its first shows that the library is that generation's."""
    runs = []
    for capability in (each for each, code in CAPABILITIES.items() if code <= card.compute_capability):
        if not (path := folder.absolute() / str(capability) / LIBRARY_NAME).is_file():
            raise UserError(f"{path} is missing: scripts/older-builds makes it")
        jobs = [("library", Job("library", [Case("its limits", partial(_poses_as, capability))]))]
        jobs += [(op, job) for op, spec in specs.items() for job in spec.jobs_on(Card(card.name, capability))]
        settings = {"GGML_SSD_LIBRARY": str(path)}
        runs += [Run(f"sm_{capability} {op}", replace(job, settings={**job.settings, **settings})) for op, job in jobs]
    return runs
