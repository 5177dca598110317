"""With a failed self-check, no driver or no memory for scratch, the host runs as stock and one line says why."""

import re

import pytest

TWO_UBATCHES = ("-c", 256, "-b", 256, "--chunks", 2)  # so that a line printed for each graph would show


def _check_fault(runner, faulty_library, fault, measured):
    variables = {"GGML_SSD_LIBRARY": faulty_library, "GGML_SSD_FAULT": fault, "GGML_SSD_PROJECTION": "auto"}
    outcome = runner.perplexity(*TWO_UBATCHES, GGML_SSD_TUNE=0, **variables)  # tuning would have a line of its own
    measured(f"stock {runner.stock_perplexity(*TWO_UBATCHES)}, ours {outcome.perplexity}, {outcome.backend_lines}")
    assert outcome.n_taken == 0
    assert outcome.perplexity == runner.stock_perplexity(*TWO_UBATCHES)
    (line,) = outcome.backend_lines
    assert re.search(fault, line, re.IGNORECASE)


@pytest.mark.parametrize("fault", ["self-check", "scratch"])
def test_fault_leaves_the_host_stock(each_device, faulty_library, fault, measured):
    _check_fault(each_device, faulty_library, fault, measured)


@pytest.mark.parametrize("fault", ["self-check", "scratch"])
def test_fault_leaves_an_older_host_stock(conda, faulty_library, fault, measured):
    _check_fault(conda, faulty_library, fault, measured)


@pytest.mark.gpu
def test_no_driver_leaves_the_gpu_stock(gpu, faulty_library, measured):
    _check_fault(gpu, faulty_library, "driver", measured)


def test_the_cpu_needs_no_driver(cpu, faulty_library):
    outcome = cpu.perplexity(*TWO_UBATCHES, GGML_SSD_LIBRARY=faulty_library, GGML_SSD_FAULT="driver")
    assert list(outcome.paths) == ["cpu"]
    assert not outcome.backend_lines


@pytest.mark.parametrize("fault", ["kernel", "self-check", "scratch"])
def test_the_real_library_has_no_faults(cpu, fault):
    outcome = cpu.perplexity(*TWO_UBATCHES, GGML_SSD_FAULT=fault)
    assert list(outcome.paths) == ["cpu"]
    assert outcome.perplexity == cpu.perplexity(*TWO_UBATCHES).perplexity
