"""tools/gpu-check --older, as far as it goes with no GPU."""

import pytest

from ggml_ssd.check import older
from ggml_ssd.check.worker import run_case
from ggml_ssd.errors import UserError
from ggml_ssd.interop.device import Device
from ggml_ssd.library import LIBRARY_NAME
from ggml_ssd.ops.registry import specs
from ggml_ssd.spec.jobs import Card


@pytest.fixture
def folder(tmp_path):
    for capability in older.CAPABILITIES:
        (tmp_path / str(capability)).mkdir()
        (tmp_path / str(capability) / LIBRARY_NAME).touch()
    return tmp_path


def test_each_library_gets_the_jobs_of_its_generation(folder):
    paths = {capability: set() for capability in older.CAPABILITIES}
    for run in older.runs_for(folder, Card("H100", 90), specs()):
        capability = int(run.op.split()[0].removeprefix("sm_"))
        assert run.job.settings["GGML_SSD_LIBRARY"] == str(folder / str(capability) / LIBRARY_NAME)
        paths[capability] |= {
            run.job.settings[name] for name in run.job.settings.keys() & {"GGML_SSD_PROJECTION", "GGML_SSD_EXPERTS"}
        }
    ampere = {"cublas", "mma", "int8", "on"}
    with_fp8 = ampere | {"fp8-mma"}
    assert paths == {75: {"cublas"}, 80: ampere, 86: ampere, 89: with_fp8, 120: with_fp8, 121: with_fp8}


def test_a_card_runs_no_newer_code(folder):
    assert {run.op for run in older.runs_for(folder, Card("A100", 80), {})} == {"sm_75 library", "sm_80 library"}


def test_a_missing_library_is_named(tmp_path):
    with pytest.raises(UserError, match=r"75/libggml-ssd\.so is missing: scripts/older-builds"):
        older.runs_for(tmp_path, Card("H100", 90), {})


@pytest.mark.parametrize(("capability", "kib", "status"), [(75, 64, "passed"), (75, 227, "failed"), (90, 64, "failed")])
def test_the_library_must_keep_to_its_generation(folder, monkeypatch, capability, kib, status):
    monkeypatch.setattr(Device, "cuda", lambda _: Device(capability, 132, kib << 10))
    (run,) = older.runs_for(folder, Card("T4", 75), {})
    assert run_case(run.job.cases[0], None).status == status
