"""Runs graphs of products in a child that has one value of GGML_SSD_PROJECTION, and judges the counters."""

import projection_graphs as graphs
import pytest
from host_process import CPU, Child, Variant

from ggml_ssd import library
from ggml_ssd.precision.products import PEER_PROJECTION, projection_bound
from ggml_ssd.weight_types import WEIGHT_TYPES

HOPPER, ADA, AMPERE = 90, 89, 80
_CHILDREN = {"wgmma": 4, "mma": 3, "int8": 3, "cublas": 3, "fp8-cublas": 2, "fp8-mma": 3}


def param(setting, kind):
    """Starting CUDA takes seconds. With `--dist loadgroup`, each group starts it once.

    The setting "cpu" runs the graph where the rule takes nothing, which holds the references to the host's results.
    """
    group = f"{setting}-{WEIGHT_TYPES.index(kind) % _CHILDREN.get(setting, 1)}"
    marks = [] if setting == "cpu" else [pytest.mark.gpu, pytest.mark.xdist_group(group)]
    return pytest.param(setting, kind, id=f"{setting}-{kind.name}", marks=marks)


def each(*pairs):
    return pytest.mark.parametrize(("setting", "kind"), [param(*pair) for pair in pairs])


def refuse(fault):
    if fault:
        pytest.fail(fault, pytrace=False)


def require_card_for(setting):
    card = library.describe()["cuda"]["gpus"][0]["compute_capability"]
    if setting in ("wgmma", "fp8-cublas") and card != HOPPER:
        pytest.skip(f"{setting} needs Hopper")
    if setting in ("mma", "int8") and card < AMPERE:
        pytest.skip(f"{setting} needs Ampere or a later card")
    if setting.startswith("fp8") and card < ADA:
        pytest.skip("FP8 needs Ada or a later card")


class ProjectionChild(Child):
    def __init__(self, host, setting):
        self.setting, self.on_gpu = setting, setting != "cpu"
        if self.on_gpu:
            require_card_for(setting)
        variant = Variant("auto") if self.on_gpu else CPU
        super().__init__(host, variant, GGML_SSD_PROJECTION=setting if self.on_gpu else "on", GGML_SSD_LOG="1")

    def bound(self, kind):
        return projection_bound(kind, self.setting) if self.on_gpu else PEER_PROJECTION

    def run(self, build, kind, *arguments, gain=1, **options):
        """`gain` is how many products' errors reach an output."""
        return self(graphs.run, build, kind, arguments, gain * self.bound(kind), **options)

    def check(self, build, kind, *arguments, n_product=1, **options):
        """The run, once it is shown that the rule made its results on this path, and that they are right."""
        run = self.run(build, kind, *arguments, **options)
        assert (run.counts.paths, run.counts.declined) == ({self.setting: n_product} if self.on_gpu else {}, {})
        refuse(run.fault)
        return run
