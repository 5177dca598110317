"""The host's own test-backend-ops passes its scan cases on each path, and fails with a wrong kernel."""

import re


def _run(runner, ops, *flags, **options):
    """The outcome, and each case that ran: its parameters, and whether it passed."""
    outcome = runner.run("test-backend-ops", "-b", "CUDA0" if runner.on_gpu else "CPU", "-o", ops, *flags, **options)
    cases = [
        ({name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", parameters)}, verdict == "OK")
        for parameters, verdict in re.findall(r"SSM_SCAN\w*\((.*?)\): .*?(OK|FAIL)\x1b", outcome.stdout)
    ]
    assert cases, outcome.stdout
    return outcome, cases


def _is_ours(case, threshold):
    return case["head_dim"] > 1 and case["n_seq_tokens"] > threshold


def test_scan_cases_pass(each_path, measured):
    outcome, cases = _run(each_path, "SSM_SCAN")
    measured(f"{sum(passed for _, passed in cases)} of {len(cases)} passed, {outcome.paths}, left {outcome.declined}")
    assert all(passed for _, passed in cases)
    # Exactly once each: the reference that a case is compared with has stayed stock.
    n_ours = sum(_is_ours(case, 64) for case, _ in cases)
    assert n_ours >= 7
    assert outcome.paths == {each_path.path: n_ours}
    assert sum(outcome.declined.values()) == len(cases) - n_ours


def test_short_and_rollback_cases_pass_with_the_threshold_lowered(each_path, measured):
    short = r"n_seq_tokens=[0-9]{1,2},|n_head=16,"  # the test above has the large ones
    # The rollback cases want a snapshot and the scan of its prefix to agree as F32 does, which is what strict gives.
    outcome, cases = _run(each_path, "^SSM_SCAN", "-p", short, GGML_SSD_MIN_TOKENS=1, GGML_SSD_PRECISION="strict")
    measured(f"{sum(passed for _, passed in cases)} of {len(cases)} passed, {outcome.paths}, left {outcome.declined}")
    assert all(passed for _, passed in cases)
    assert any(case["K"] > 1 and _is_ours(case, 1) for case, _ in cases)
    assert list(outcome.paths) == [each_path.path]
    assert outcome.n_taken >= sum(_is_ours(case, 1) for case, _ in cases)  # a rollback case holds several scans


def test_a_wrong_kernel_fails_the_cases_that_it_takes(each_path, faulty_library, measured):
    fault = {"GGML_SSD_LIBRARY": faulty_library, "GGML_SSD_FAULT": "kernel"}
    outcome, cases = _run(each_path, "SSM_SCAN", "-p", "n_head=16,", check=False, **fault)
    measured(f"{sum(not passed for _, passed in cases)} of {len(cases)} failed, {outcome.paths}")
    assert outcome.status == 1
    assert list(outcome.paths) == [each_path.path]
    assert [passed for _, passed in cases] == [not _is_ours(case, 64) for case, _ in cases]
