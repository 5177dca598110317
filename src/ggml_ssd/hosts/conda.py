"""Installs conda-forge's ready build of llama.cpp."""

import asyncio
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from ggml_ssd.errors import UserError

_CHANNEL = "conda-forge"


def create(directory: Path, *, build: int, cpu_only: bool) -> None:
    """Creates the prefix `directory`. Unless `cpu_only`, the solver takes a CUDA build where the driver allows one."""
    spec = f"llama.cpp=={build}[build=cpu*]" if cpu_only else f"llama.cpp=={build}"
    # The user's own client comes first, because it knows their mirrors and proxies.
    if client := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        command = [client, "create", "--yes", f"--prefix={directory}", "--override-channels", "-c", _CHANNEL, spec]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise UserError(f"{Path(client).name} could not install {spec} from {_CHANNEL}: its reason is above")
    elif find_spec("rattler"):
        asyncio.run(_create_with_rattler(directory, spec))
    else:
        raise UserError("--conda needs micromamba, mamba or conda on PATH, or else `pip install py-rattler`")


async def _create_with_rattler(directory: Path, spec: str) -> None:
    import rattler

    try:
        records = await rattler.solve([_CHANNEL], [spec], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, directory)
    except Exception as error:  # its errors have no base class of their own
        reason = " ".join(str(error).split())
        raise UserError(f"could not install {spec} from {_CHANNEL}: {reason}") from error
