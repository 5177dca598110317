"""`ggml-ssd sweep`: with the real llama-bench, then with a scripted one."""

import csv
import fcntl
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from ggml_ssd.commands.demo import MODEL

QUICK = ("-p", 256, "-n", 4, "-r", 2, "-t", 2)


def _rows(document):
    return {row["ubatch"]: row for row in document["summary"]}


def _check_real_sweep(cli, host, path, short_path="stock", **variables):
    model = shutil.copy(MODEL, cli.folder / "a, b.gguf")  # llama-bench itself would split the name at the comma
    n_seq = 3 if host.find_command("llama-batched-bench") else 0  # 0.1.0 built its host without that
    flags = (*QUICK, "-ub", "64,128", "-npl", n_seq)
    done = cli("sweep", "-m", model, "--host", host.bin_dir, "--json", "--", *flags, **variables)
    document = json.loads(done.stdout)
    rows = _rows(document)
    assert {size: row["path"] for size, row in rows.items()} == {64: short_path, 128: path, None: short_path}
    assert document["rows"][0]["lowered"]["paths"] == [path]
    assert rows[128]["took"] in ("mixer", "mixer+projection")
    assert rows[128]["scratch_bytes"] > 0
    assert [row["n_seq"] for row in document["parallel_rows"]] == [3] * bool(n_seq)
    all_rows = document["rows"] + document["parallel_rows"]
    assert all(len(row[kind]["samples"]) == 2 for row in all_rows for kind in ("stock", "ours"))
    assert all(row["ours"]["declined"] or row["ours"]["taken"] for row in all_rows)  # the backend read their graphs
    assert document["environment"]["threads"] == 2
    assert json.loads((cli.folder / "sweep-a, b" / "sweep.json").read_text()) == document


def test_real_sweep(cli, host):
    _check_real_sweep(cli, host, "cpu", CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_real_sweep_on_the_gpu(cli, host):
    _check_real_sweep(cli, host, "fused", "recurrent", GGML_SSD_SHORT_MIXER="on")


def test_real_sweep_with_an_older_host(cli, conda_host):
    _check_real_sweep(cli, conda_host, "cpu", CUDA_VISIBLE_DEVICES="")


def test_real_sweep_over_lists(cli, host):
    n_seq = 2 if host.find_command("llama-batched-bench") else 0
    flags = ("-p", "96,128", "-ub", 128, "-d", "0,32", "-ncmoe", 1, "-n", 2, "-r", 1, "-t", 1, "-npl", n_seq)
    done = cli("sweep", "-m", MODEL, "--host", host.bin_dir, "--json", "--", *flags, CUDA_VISIBLE_DEVICES="")
    document = json.loads(done.stdout)
    names = ["pp96 @ d0", "pp128 @ d0", "pp96 @ d32", "pp128 @ d32", "tg2 @ d0", "tg2 @ d32"]
    assert [row["test"] for row in document["summary"]] == names
    assert all(row["stock_ts"] and row["ours_ts"] for row in document["summary"] + document["parallel_summary"])
    assert [row["path"] for row in document["summary"][:4]] == ["cpu"] * 4


def test_real_lack_of_memory_is_recorded(cli, host):
    limited = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
if sys.argv[sys.argv.index("-ub") + 1] == "128":  # the ubatch that fits need not read the whole prompt
    sys.argv[sys.argv.index("-p") + 1] = "128"
os.execv({str(host.tool("llama-bench"))!r}, sys.argv)
"""
    _wrap_host(cli, host, limited)
    flags = ("-p", 100000, "-b", 100000, "-ub", "128,100000", "-n", 0, "-r", 1, "-t", 2)
    rows = _rows(json.loads(cli("sweep", "-m", MODEL, "--json", "--", *flags, CUDA_VISIBLE_DEVICES="").stdout))
    assert rows[128]["path"] == "cpu"
    assert rows[100000]["failure"] == "stock: out of memory; ours: out of memory"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--no-such-flag"], "--no-such-flag"), (["-t", "1,2"], "give one value for n_threads")],
)
def test_flags_that_llama_bench_cannot_use_fail_at_once(cli, host, flags, cause):
    assert cause in cli.error("sweep", "-m", MODEL, "--host", host.bin_dir, "-o", "out", "--", *flags)
    assert not (cli.folder / "out").exists()


def test_truncated_model_is_named(cli, host):
    (cli.folder / "cut.gguf").write_bytes(MODEL.read_bytes()[:1_000_000])
    assert "not within the file bounds" in cli.error("sweep", "-m", "cut.gguf", "--host", host.bin_dir)


def test_backend_that_is_turned_off_is_not_measured(cli, host):
    assert "GGML_SSD=0" in cli.error("sweep", "-m", MODEL, "--host", host.bin_dir, GGML_SSD=0)


def _wrap_host(cli, host, source):
    """Puts on PATH a host with the real libraries, and this program as its llama-bench."""
    cli.program("path/llama-bench", source)
    (cli.folder / "lib").symlink_to(host.lib_dir)
    (cli.folder / "llama_cpp").mkdir()


class Scripted:
    def __init__(self, cli):
        self.cli = cli
        self.saved = cli.folder / "out"

    def __call__(self, script=None, *options, flags=("-ub", "64-256*2"), model="model.gguf", status=0):
        (self.cli.folder / model).write_bytes(b"GGUF")
        (self.cli.folder / "calls").write_text("")
        arguments = ("sweep", f"--model={model}", "-o", "out", *options, "--", *flags)
        return self.cli(*arguments, status=status, SCRIPT=json.dumps(script or {}))

    @property
    def calls(self):
        return [json.loads(line) for line in (self.cli.folder / "calls").read_text().splitlines()]

    @property
    def names(self):
        return [call["name"] for call in self.calls]

    @property
    def document(self):
        return json.loads((self.saved / "sweep.json").read_text())


@pytest.fixture
def sweep(cli, host):
    _wrap_host(cli, host, Path(__file__).with_name("scripted_llama_bench.py").read_text())
    return Scripted(cli)


@pytest.fixture
def parallel(sweep):
    """The same, on a host that has llama-batched-bench."""
    sweep.cli.program("path/llama-batched-bench", Path(__file__).with_name("scripted_batched_bench.py").read_text())
    return sweep


def test_parallel_sequences_in_every_report(parallel, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "1")
    done = parallel({"ours x4": 1500, "stock x8": "cut short", "ours x32": "no memory"}, flags=("-ub", 128))
    text = " ".join(done.stdout.split())
    assert "tg128 x4 1000 ± 2 1500 ± 2 +50.0% stock decode_attention" in text
    assert "tg128 x8 1000 ± 2 1000 ± 2 +0.0% (noise) stock tg128 x32 1000 ± 2 out of memory" in text
    assert parallel.names.count("stock x8") == 2
    assert parallel.calls[-1]["context"] is None
    assert [row["test"] for row in parallel.document["summary"]] == ["pp16384", "tg128"]
    summary = parallel.document["parallel_summary"]
    assert [(row["sequences"], row["gain_percent"]) for row in summary] == [(4, 50), (8, 0), (32, None)]
    assert [row["sequences"] for row in csv.DictReader((parallel.saved / "sweep.csv").open())][1:] == [
        "",
        "4",
        "8",
        "32",
    ]
    assert "-r 3 -npl 4,8,32\n" in (parallel.saved / "sweep.md").read_text()
    assert parallel.cli("sweep", "--show", "out").stdout == done.stdout


def test_parallel_sequences_are_added_to_a_saved_sweep(parallel):
    parallel(flags=("-ub", 128, "-npl", 0))
    assert parallel.document["parallel_rows"] == []
    parallel(flags=("-ub", 128, "-npl", 2))
    assert parallel.names == ["trial", "stock x2", "ours x2"]


def _values(call, *flags):
    given = dict(zip(call["flags"], call["flags"][1:], strict=False))
    return tuple(given.get(flag) for flag in flags)


def test_lists_reach_both_benches_and_every_report(parallel):
    script = {"ours 128 -p 512 -d 64 -ncmoe 8": 1500, "stock 128 -p 512 -d 64 -ncmoe 0": "no memory"}
    done = parallel(script, flags=("-p", 512, "-ub", 128, "-d", "64,0", "--n_cpu_moe", "0-8+8", "-npl", 2))
    contexts = [(None, None), ("64", None), (None, "8"), ("64", "8")]
    for name in ("stock 128", "ours 128", "ours gen"):
        assert [_values(call, "-d", "-ncmoe") for call in parallel.calls if call["name"] == name] == contexts
    batched = [_values(call, "-npp", "--n-cpu-moe") for call in parallel.calls if call["name"] == "ours x2"]
    assert batched == [(depth or "0", layers) for depth, layers in contexts]
    assert _values(parallel.calls[0], "-d", "-ncmoe") == (None, "8")  # the trial is quick, and fits if anything does

    text = " ".join(done.stdout.split())
    assert "pp512 @ d64 ncmoe 8 128 1000 ± 2 1500 ± 2 +50.0%" in text
    assert "pp512 @ d64 ncmoe 0 128 out of memory 1000 ± 2" in text
    assert "tg128 x2 @ d64 ncmoe 8" in text
    row = list(csv.DictReader((parallel.saved / "sweep.csv").open()))[3]
    assert (row["n_prompt"], row["depth"], row["n_cpu_moe"], row["gain_percent"]) == ("512", "64", "8", "50.0")
    assert "-ub 128 -r 3 -d 0,64 -ncmoe 0,8 -npl 2\n" in (parallel.saved / "sweep.md").read_text()
    assert parallel.cli("sweep", "--show", "out").stdout == done.stdout


def test_a_sweep_of_version_1_resumes_and_takes_a_longer_list(parallel):
    """The file is an interrupted sweep on the scripted benches, as the code for version 1 wrote it."""
    flags = ("-p", 512, "-ub", 128, "-ncmoe", 8, "-t", 4, "-npl", 2)
    parallel(flags=("-ub", 128, "-n", 0))
    old = json.loads(Path(__file__).with_name("sweep-version-1.json").read_text())
    old["environment"] = parallel.document["environment"]
    (file := parallel.saved / "sweep.json").write_text(text := json.dumps(old))

    for depths, cause in [("0,x", "-d takes"), ("0,32", "(-d 64 -> [0, 32])")]:
        assert cause in parallel(flags=(*flags, "-d", depths), status=1).stderr
        assert file.read_text() == text
    assert "-d takes" in parallel({}, "--force", flags=(*flags, "-d", "0,x"), status=1).stderr
    assert (parallel.names, file.read_text()) == ([], text)

    parallel(flags=(*flags, "-d", 64))
    assert parallel.names == ["trial", "stock gen", "stock x2", "ours x2"]
    parallel(flags=(*flags, "-d", "0,64"))
    assert len(parallel.names) == 7
    new = parallel.document
    assert (new["version"], new["complete"], new["started"]) == (2, True, old["started"])
    assert [(row["depth"], row["ours_ts"]) for row in new["summary"][:2]] == [(0, 1000), (64, 1234)]


def test_a_host_without_the_batched_bench(sweep):
    assert "has no llama-batched-bench" in sweep(flags=("-ub", 128, "-npl", 4), status=1).stderr
    assert sweep.names == []
    assert "parallel sequences are left out: the llama.cpp in" in sweep(flags=("-ub", 128)).stderr


def test_default_plan(sweep):
    sweep(flags=())
    assert list(_rows(sweep.document)) == [32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, None]
    (flags,) = (call["flags"] for call in sweep.calls if call["name"] == "stock 2048")
    assert " ".join(flags).endswith("-fa 1 -p 16384 -n 0 -b 8192 -ub 2048 -r 3")


def test_stock_and_ours_alternate(sweep):
    sweep({}, "--rounds", 2, flags=("-ub", "128,256", "-n", 0))
    kinds = [name.split()[0] for name in sweep.names]
    assert kinds == ["trial", "stock", "ours", "ours", "stock", "ours", "stock", "stock", "ours"]
    assert len(sweep.document["rows"][0]["ours"]["samples"]) == 6


def test_reports(sweep):
    done = sweep({"lowered 64": 1100, "ours 128": 1005, "stock 256": 2000, "ours 256": 2500})
    assert done.stdout == (
        "model.gguf (mamba2, 1.00 GiB) on A GPU\n"
        f"llama.cpp abc1234 (CUDA), ggml-ssd {sweep.document['environment']['ggml_ssd_version']} "
        "with its default settings\n"
        "\n"
        "test               ubatch  stock t/s  ggml-ssd t/s  gain           path   took        scratch MB\n"
        "pp16384                64   1000 ± 2      1000 ± 2  +0.0% (noise)  stock\n"
        "pp16384               128   1000 ± 2      1005 ± 2  +0.5% (noise)  fused  mixer+scan         1.3\n"
        "pp16384               256   2000 ± 2      2500 ± 2  +25.0%         fused  mixer              2.6\n"
        "tg128                       1000 ± 2      1000 ± 2  +0.0% (noise)  stock\n"
        "pp16384 (lowered)      64   1000 ± 2      1100 ± 2  +10.0%         fused  scan               0.6\n"
        "\n"
        "(lowered): with GGML_SSD_MIN_TOKENS just below that ubatch.\n"
        "Use -ub 256: 2500 tokens/s, +25.0% on stock's best, at -ub 256.\n"
        "Set GGML_SSD_MIN_TOKENS=63: against 64, it gives +10.0% at 64 tokens.\n"
    )
    assert (sweep.saved / "sweep.png").read_bytes().startswith(b"\x89PNG")
    row = list(csv.DictReader((sweep.saved / "sweep.csv").open()))[2]
    assert (row["ubatch"], row["ours_ts"], row["gain_percent"], row["path"]) == ("256", "2500.0", "25.0", "fused")
    assert "| 2500 ± 2 | +25.0% | fused | mixer | 2.6 |" in " ".join((sweep.saved / "sweep.md").read_text().split())
    assert sweep.cli("sweep", "--show", "out").stdout == done.stdout
    for name, suffix in (("markdown", "md"), ("csv", "csv")):
        shown = sweep.cli("sweep", "--show", "out/sweep.json", "--format", name).stdout
        assert shown == (sweep.saved / f"sweep.{suffix}").read_text()


def test_a_gain_that_the_backend_cannot_have_made_is_pointed_out(sweep):
    assert "more --rounds" in sweep({"ours gen": 1100}, flags=("-ub", 128)).stdout


def test_progress_reaches_a_log(sweep):
    assert "[2/4] ubatch 128, ours\n" in sweep(flags=("-ub", 128)).stderr


def test_flags_without_their_dashes_get_a_hint(cli):
    assert "-p (flags for llama.cpp go after --)" in cli("sweep", "-m", MODEL, "-p", 512, status=2).stderr


def test_the_command_in_a_report_has_the_settings(sweep, monkeypatch):
    monkeypatch.setenv("GGML_SSD_SCAN", "gemm")
    monkeypatch.setenv("GGML_SSD_MIXER", "0")
    monkeypatch.setenv("GGML_SSD_EXPERTS", "on")
    monkeypatch.setenv("GGML_SSD_DECODE_ATTENTION", "on")
    monkeypatch.setenv("GGML_SSD_INDEXER", "1")
    sweep(flags=("-ub", 128))
    settings = "GGML_SSD_SCAN=gemm GGML_SSD_MIXER=0 GGML_SSD_EXPERTS=on GGML_SSD_DECODE_ATTENTION=on GGML_SSD_INDEXER=1"
    assert f"    {settings} ggml-ssd sweep -m" in (sweep.saved / "sweep.md").read_text()


def test_a_report_has_every_other_variable_of_ggml(sweep, monkeypatch):
    monkeypatch.setenv("GGML_SSD_CPU", "baseline")
    monkeypatch.setenv("GGML_CUDA_OTHER", "a b")
    monkeypatch.setenv("GGML_SSD_LOG", "1")
    assert "with GGML_CUDA_OTHER='a b' GGML_SSD_CPU=baseline\n" in sweep(flags=("-ub", 128)).stdout
    assert "    GGML_CUDA_OTHER='a b' GGML_SSD_CPU=baseline ggml-ssd sweep" in (sweep.saved / "sweep.md").read_text()
    monkeypatch.delenv("GGML_CUDA_OTHER")
    assert "other conditions (GGML_CUDA_OTHER" in sweep(flags=("-ub", 128), status=1).stderr
    monkeypatch.setenv("GGML_SSD_EXPLAIN", "89 128 101376 A card")
    assert "nothing to time" in sweep({}, "--force", status=1).stderr


@pytest.mark.parametrize("name", ["sweep.md", "sweep.csv", "sweep.png", "sweep.json"])
def test_a_file_that_is_not_the_sweeps_is_kept(sweep, name):
    sweep.saved.mkdir()
    (sweep.saved / name).write_text("my notes")
    assert name in sweep(flags=("-ub", 128), status=1).stderr
    assert {path.name: path.read_text() for path in sweep.saved.iterdir()} == {name: "my notes"}


def test_notes_in_a_report_are_kept_until_it_is_forced(sweep):
    sweep(flags=("-ub", 128))
    notes = (page := sweep.saved / "sweep.md").read_text() + "my notes"
    page.write_text(notes)
    assert "sweep.md is not as this sweep wrote it" in sweep(flags=("-ub", 256), status=1).stderr
    assert page.read_text() == notes

    page.rename(elsewhere := sweep.cli.folder / "notes.md")
    page.symlink_to(elsewhere)
    (sweep.saved / "sweep.json").chmod(0o600)
    sweep({}, "--force", flags=("-ub", 256))
    assert (elsewhere.read_text(), "my notes" in page.read_text()) == (notes, False)
    assert (sweep.saved / "sweep.json").stat().st_mode & 0o777 == 0o600


def test_a_sweep_that_has_no_digests_of_its_reports_resumes(sweep):
    sweep(flags=("-ub", 128))
    (sweep.saved / "sweep.json").write_text(json.dumps({k: v for k, v in sweep.document.items() if k != "reports"}))
    sweep(flags=("-ub", 256))
    assert sweep.names == ["trial", "ours 256", "stock 256"]


def test_a_models_name_stays_text(sweep):
    name = "=1+1|<b>$x^{$ @you `*模型*`\x1b.gguf"
    done = sweep(model=name, flags=("-ub", 128))
    assert "\x1b" not in done.stdout
    assert next(csv.DictReader((sweep.saved / "sweep.csv").open()))["model"].startswith("'=1+1")
    assert (sweep.saved / "sweep.md").read_text().startswith(r"=1+1\|\<b\>\$x^{\$ @&#8203;you \`\*模型\*\`?.gguf")
    assert sweep.document["environment"]["model"] == name


def test_out_of_memory_is_recorded_and_the_sweep_goes_on(sweep):
    done = sweep({"stock 128": "no memory", "ours 128": "no memory"})
    rows = _rows(sweep.document)
    assert rows[128]["failure"] == "stock: out of memory; ours: out of memory"
    assert rows[256]["ours_ts"] == rows[None]["ours_ts"] == 1000
    assert done.stdout.count("out of memory") == 2
    sweep()
    assert sweep.names == ["trial"]


def test_sweep_in_which_nothing_fits(sweep):
    done = sweep({"stock 128": "no memory", "ours 128": "no memory"}, flags=("-ub", 128, "-n", 0))
    assert "no ubatch to recommend" in done.stdout
    assert sweep.document["advice"]["ubatch"] is None


@pytest.mark.parametrize(
    ("failure", "cause"),
    [("CUDA error: an illegal instruction", "CUDA error: an illegal instruction"), ("killed", "ended by signal 9")],
)
def test_other_failure_is_reported_and_tried_again(sweep, failure, cause):
    done = sweep({"ours 128": failure}, status=1)
    assert f"At ubatch 128, ours failed: {cause}" in done.stdout
    sweep()
    assert sweep.names == ["trial", "ours 128"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_interrupted_sweep_keeps_its_rows_and_resumes(sweep, name):
    done = sweep({"ours 128": 1234, "ours 256": name}, status=128 + signal.Signals[name])
    assert "the same command resumes" in done.stderr
    assert not Path(f"/proc/{sweep.calls[-1]['pid']}/cwd").exists()  # llama-bench was stopped
    assert not sweep.document["complete"]
    assert "1234" in (sweep.saved / "sweep.md").read_text()
    sweep()
    assert sweep.names == ["trial", "ours 256", "ours gen", "stock gen"]
    assert sweep.document["complete"]
    assert _rows(sweep.document)[128]["ours_ts"] == 1234


def test_a_killed_sweeps_partial_file_goes_even_if_the_next_is_refused(sweep):
    sweep(flags=("-ub", 128))
    (sweep.saved / f"sweep.json.{2**22 + 1}.partial").write_text("{")
    sweep({"gpu": "Another"}, flags=("-ub", 128), status=1)
    assert sorted(path.suffix for path in sweep.saved.iterdir()) == [".csv", ".json", ".md", ".png"]


def test_saved_sweep_can_be_extended(sweep):
    sweep(flags=("-ub", 256))
    sweep(flags=("-ub", 128))
    assert sweep.names == ["trial", "stock 128", "ours 128"]
    assert list(_rows(sweep.document)) == [128, 256, None]


@pytest.mark.parametrize(
    ("script", "flags", "cause"), [({"gpu": "Another"}, (), "gpu 'A GPU' -> 'Another'"), ({}, ("-p", 512), "-p 16384")]
)
def test_other_conditions_do_not_mix_with_a_saved_sweep(sweep, script, flags, cause):
    sweep(flags=("-ub", 128))
    before = sweep.document
    assert cause in sweep(script, flags=("-ub", 128, *flags), status=1).stderr
    assert sweep.document == before
    sweep(script, "--force", flags=("-ub", 128, *flags))
    assert "ours 128" in sweep.names


def test_figures_from_before_and_after_tuning_do_not_mix(sweep):
    sweep(flags=("-ub", 128))
    (records := sweep.cli.folder / "cache" / "ggml-ssd" / "tune").mkdir(parents=True)
    (records / "A-GPU.txt").write_text("ggml-ssd-tune 1\nq4_K 64\n")
    assert "other conditions (tuning_sha256" in sweep(flags=("-ub", 256), status=1).stderr


def test_two_sweeps_do_not_share_a_folder(sweep):
    sweep.saved.mkdir()
    descriptor = os.open(sweep.saved, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert "another sweep" in sweep(status=1).stderr
    os.close(descriptor)


def test_compare(sweep):
    sweep(flags=("-ub", "128,256"))
    sweep.saved.rename(sweep.saved.with_name("before"))
    sweep({"gpu": "Another", "ours 256": 1200}, flags=("-ub", "256,512"))
    text = " ".join(sweep.cli("sweep", "--compare", "before", "out").stdout.split())
    assert "pp16384 256 1000 ± 2 1200 ± 2 +20.0% +0.0% (noise) fused" in text
    assert "Changed: gpu 'A GPU' -> 'Another'" in text
    assert "left out: 2" in text
    rows = json.loads(sweep.cli("sweep", "--compare", "before", "out", "--json").stdout)["rows"]
    assert [(row["ubatch"], round(row["change_percent"])) for row in rows] == [(256, 20), (None, 0)]
    sweep({}, "--force", flags=("-p", 512, "-n", 0, "-ub", 256))
    assert "no test in common" in sweep.cli.error("sweep", "--compare", "before", "out")


def test_saved_files_as_they_may_come_back(sweep):
    shown = sweep(flags=("-ub", 128)).stdout
    text, file = (sweep.saved / "sweep.json").read_text(), sweep.saved / "copy.json"
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding=encoding, newline="\r\n")
        assert sweep.cli("sweep", "--show", file).stdout == shown
    for damaged, cause in [
        (text[:200], "not valid JSON"),
        ("[]", "not a saved sweep"),
        (text.replace('"version": 2', '"version": 3'), "version 3"),
        (text.replace('"gpu"', '"card"'), "lacks 'gpu'"),
        (text.replace("998.0", "NaN"), "not speeds"),
    ]:
        file.write_text(damaged)
        assert cause in sweep.cli.error("sweep", "--show", file)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-m", "gone.gguf"], "gone.gguf: No such file"),
        (["-m", "path"], "path: Is a directory"),
        (["-m", MODEL.with_suffix(".txt")], "not a GGUF file"),
        (["--show", "gone"], "gone: No such file"),
        (["--show", MODEL], "not a saved sweep"),
        (["--show", "path", "-o", "out"], "go with -m"),
    ],
)
def test_errors_name_the_cause(cli, arguments, cause):
    assert cause in cli.error("sweep", *arguments)


def test_the_manuals_sweep_opens_and_prints_as_shown(cli):
    docs = Path(__file__).parents[2] / "docs"
    printed = cli("sweep", "--show", docs / "nano-9b-sweep", "--format", "markdown").stdout
    assert printed.splitlines() == (docs / "nano-9b-sweep/sweep.md").read_text().splitlines()


def test_a_sweep_that_saved_the_indexer_as_a_boolean_prints_the_same(cli, tmp_path):
    manuals = Path(__file__).parents[2] / "docs" / "nano-9b-sweep"
    saved = json.loads((manuals / "sweep.json").read_text())
    saved["environment"]["indexer"] = True
    (tmp_path / "sweep.json").write_text(json.dumps(saved))
    older, current = (cli("sweep", "--show", folder, "--format", "markdown").stdout for folder in (tmp_path, manuals))
    assert older == current
    assert "with its default settings" in older
