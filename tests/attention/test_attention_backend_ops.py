"""Both rules in llama.cpp's own test-backend-ops. On a GPU the two tests share all its cases."""

import itertools
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from test_attention_programs import each_variant, settings

from ggml_ssd import library

FEW_QUERIES = r"\bnb=(\d|1[0-6]),"
# The CPU's references take many minutes, so the cases are dealt to processes, by whether they match each of these.
HALVES = [(f"(?=.*{mark})", f"(?!.*{mark})") for mark in ("sinks=1", "hsk=(64|128),", "type_K=f16")]

# Under emulation: one small case of each kind, and some that the rule leaves.
QUICK_CASES = "|".join(
    [
        r"hsk=128,hsv=128,nh=4,nr23=\[1,1\],kv=113,nb=3,.*prec=f32",
        r"hsk=(64|128),hsv=\d+,nh=4,nr23=\[4,1\],kv=512,nb=1,mask=1,sinks=1,max_bias=0.*prec=f32,type_K=(f16|q8_0),",
        r"hs=128,nh=4,gqa=1,",
    ]
)


def _is_ours(parameters):
    values = dict(re.findall(r"(\w+)=(\w+)", parameters))
    dims = {values[name] for name in ("hs", "hsk", "hsv") if name in values}
    types = {values[name] for name in ("type_KV", "type_K", "type_V") if name in values}
    is_known = types == {"f16"} or types <= {"q8_0", "q4_0"} or (types, dims) == ({"bf16"}, {"128"})
    return dims in ({"64"}, {"128"}, {"256"}) and is_known and int(values["nb"]) <= 16


def run_hosts_cases(host, variant, rule, monkeypatch, folder, *, all_cases, quick_cases):
    """The parameters of the cases, once all have passed, and the rule's paths and reasons to decline."""
    chosen = settings(variant, monkeypatch, rule)
    shares = ["^" + all_cases + "".join(marks) for marks in itertools.product(*HALVES)]

    def run(number, pattern):
        stats = folder / f"stats-{number}"
        flags = ("-o", "FLASH_ATTN_EXT", "-b", "CUDA0" if variant.on_gpu else "CPU", "-p", pattern)
        done = subprocess.run(
            [host.tool("test-backend-ops"), *flags],
            env=host.backend_environment(stats) | chosen | {"TEST_ARG_HARDWARE_CONCURRENCY": "4"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=1800,
        )
        cases = re.findall(r"FLASH_ATTN_EXT\((.*?)\): .*?(OK|FAIL)\x1b", done.stdout)
        assert [parameters for parameters, verdict in cases if verdict != "OK"] == []
        assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-1000:]
        return [parameters for parameters, _ in cases], library.read_stats(stats)

    cases, taken, declined = [], Counter(), Counter()
    with ThreadPoolExecutor(len(shares)) as pool:
        for some, counters in pool.map(run, itertools.count(), shares if variant.on_gpu else [quick_cases]):
            cases += some
            taken.update(library.paths_taken(counters, rule))
            declined.update(counters["declined"].get(rule, {}))
    return cases, dict(taken), dict(declined)


@each_variant
def test_the_hosts_own_prompts_pass(host, variant, tmp_path, monkeypatch, measured):
    quick = r"hsk=(64|80),hsv=\d+,nh=4,nr23=\[1,1\],kv=512,nb=32,.*prec=f32|hs=128,nh=4,gqa=1,.*nb=64,"
    quick += r"|hsk=576,hsv=512,nh=1,nr23=\[4,1\],kv=512,nb=32,mask=1,sinks=0,max_bias=0.*prec=f32"
    cases, taken, declined = run_hosts_cases(
        host, variant, "prefill_attention", monkeypatch, tmp_path, all_cases=f"(?!.*{FEW_QUERIES})", quick_cases=quick
    )
    measured(f"{len(cases)} cases, {taken}, left {declined}")
    assert sum(taken.values()) + sum(declined.values()) == len(cases)
    assert sum(taken.values()) >= 10


@each_variant
def test_the_hosts_own_cases_pass(host, variant, tmp_path, monkeypatch, measured):
    cases, taken, declined = run_hosts_cases(
        host,
        variant,
        "decode_attention",
        monkeypatch,
        tmp_path,
        all_cases=f"(?=.*{FEW_QUERIES})",
        quick_cases=QUICK_CASES,
    )
    measured(f"{len(cases)} cases, {taken}, left {declined}")
    # Exactly once each: the reference that a case is compared with has stayed stock.
    ours = [parameters for parameters in cases if _is_ours(parameters)]
    assert taken == {"split-kv": len(ours)}
    assert 20 <= len(ours) < len(cases)
    assert any("n_cells" in parameters for parameters in ours)
