"""Cases that end in each way that a real one can. A worker imports them from here."""

import math
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

from ggml_ssd.ops.linear import workload
from ggml_ssd.precision.products import PEER_PROJECTION
from ggml_ssd.spec import Spec
from ggml_ssd.spec.jobs import HostLacksError
from ggml_ssd.spec.workload import Measured, hold


class ToySpec(Spec):
    """It has these jobs on any card, and the scan's benchmark."""

    workload = trials = None

    def __init__(self, jobs=(), sanitized=(), timing=""):
        super().__init__("scan")
        self._jobs, self.example, self.cpu_example = {False: jobs, True: sanitized}, timing, timing

    def jobs(self, card, sanitized):
        return self._jobs[sanitized]


def right(_place):
    return Measured(1e-9, 1e-7, os.environ.get("GGML_SSD_SCAN", "unset"))


def nan_output(_place):
    return Measured(hold("y", np.array([1, np.nan]), np.ones(2), 1e-7, ["token"]), 1e-7)


def nan_error(_place):
    return Measured(math.nan)


def over_its_bound(_place):
    return Measured(1e-3, 1e-7)


def raises(_place):
    raise RuntimeError("an illegal address")


def lacking(_place):
    raise HostLacksError("this llama.cpp has no such op")


def crashes(_place):
    os.abort()


def leaves_quietly(_place):
    os._exit(0)


def hangs(fifo, _place):
    """With a child of its own, which holds `fifo` open for as long as it lives."""
    with Path(fifo).open("w") as held:
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], stdout=held)
    threading.Event().wait()


def on_stock(run, place):
    """A case that stock computes, with its bound if it is a product."""
    place.compute = lambda graph, *_: graph.compute(place.stock)
    workload.projection_bound = lambda *_: PEER_PROJECTION
    return run(place)
