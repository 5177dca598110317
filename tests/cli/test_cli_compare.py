"""`ggml-ssd compare` with a real server. No test judges a speed, or depends on when the server receives a request."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from ggml_ssd.commands.demo import MODEL

SHORT = ("--prompts", 300, "--tokens", 8, "--seconds", 1)
KEY = "key-of-the-user"


class Servers:
    """A host whose llama-server notes each start, and then becomes the real one."""

    def __init__(self, cli, host):
        self.log = cli.folder / "starts"
        self.log.touch()
        self.variables = {"LD_LIBRARY_PATH": host.environment().get("LD_LIBRARY_PATH", "")}
        self.cli, self.real = cli, str(host.tool("llama-server"))
        self.script()

    def script(self, more=""):
        note = "json.dumps([os.getpid(), 'GGML_BACKEND_PATH' in os.environ, sys.argv[1:]])"
        start = f"os.execv({self.real!r}, [{self.real!r}, '-t', '1', *sys.argv[1:]])"
        source = f"with open({str(self.log)!r}, 'a') as log: print({note}, file=log)\n{more}\n{start}"
        self.folder = self.cli.program("host/llama-server", source).parent

    def arguments(self, *more, model=MODEL):
        return "compare", "-m", model, "--host", self.folder, *more

    def compare(self, *more, model=MODEL, **variables):
        return self.cli(*self.arguments(*more, model=model), **self.variables, **variables)

    def starts(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]


@pytest.fixture
def servers(cli, host):
    yield (found := Servers(cli, host))
    assert [pid for pid, _, _ in found.starts() if Path(f"/proc/{pid}").exists()] == []


def test_the_backend_runs_on_our_side_alone(servers):
    site = ("--port", 1, "--host", "unused.sock", "--api-key", KEY, "--api-prefix", "/v")
    done = servers.compare("--json", "--seconds", 600, *SHORT[:4], "--", "-bs", "-ub", 256, *site, LLAMA_API_KEY=KEY)
    result = json.loads(done.stdout)
    assert result["stock"] == {"n_start": 2, "attached": False, "taken": {}}
    assert result["ours"]["taken"]["scan"] > 0
    assert result["agreement"]["agrees"]
    (only,) = result["rounds"]
    assert all(
        only[metric][side]["n_sample"] >= 4 for metric in ("first_token", "prompt") for side in ("stock", "ours")
    )
    (trial,) = result["trials"]
    assert (trial["flags"], trial["failure"], trial["n_start"] > 0) == (["-ub", "2048"], None, True)
    served = [(is_ours, words) for _, is_ours, words in servers.starts() if words != ["--help"]]
    assert [is_ours for is_ours, _ in served[:5]] == [False, True, False, True, True]
    assert all(words[2:4] == ["--host", "127.0.0.1"] and words[6:9] == ["-bs", "-ub", "256"] for _, words in served)
    assert served[4][1][9:] == ["-ub", "2048"]
    assert KEY not in done.stdout + done.stderr


def test_rounds_and_a_soak_take_the_scan(servers):
    more = ("--prompts", 200, "2x30", "--tokens", 12, "--soak", 50, "--no-advice", "--json", "--", "-np", 2)
    result = json.loads(servers.compare("--seconds", 1, *more).stdout)
    assert (result["ours"]["taken"]["scan"] > 0, result["stock"]["taken"]) == (True, {})
    assert (result["agreement"]["agrees"], result["trials"]) == (True, [])
    assert [each["prompts"] for each in result["rounds"]] == [[200], [30, 30]]
    assert [each["n_token"] >= 5 * i for i, each in enumerate(result["soak"], 1) if each["resident_mib"]] == [True] * 10


def test_markdown_keeps_names_as_text_and_says_that_nothing_was_taken(servers, cli):
    (model := cli.folder / "<b>*a*|[x](y).gguf").symlink_to(MODEL)
    more = ("--no-advice", "--format", "markdown", "--", "--alias", "<i>`z`", "--hf_token", KEY)
    text = servers.compare("--seconds", 1, *more, model=model, GGML_SSD_MIN_TOKENS=100_000).stdout
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert inline[0].content.startswith(model.name)
    assert ("The backend took nothing" in text, KEY in text) == (True, False)


@pytest.mark.parametrize(
    ("more", "status", "cause"),
    [
        (("--", "--no-such"), 1, "--no-such"),
        (("--", "-m", "other.gguf"), 1, "name the model once"),
        (("-m", "absent.gguf"), 1, "absent.gguf: No such file"),
        (("-m", MODEL.with_suffix(".txt")), 1, "not a GGUF file"),
        (("--prompts", 5000, "--", "-c", 512), 1, "do not fit"),
        (("--prompts", "257x5"), 2, "at most 256"),
        ((f"--api-key={KEY}",), 2, "go after --"),
    ],
)
def test_bad_arguments_are_named(servers, more, status, cause):
    done = servers.compare(*more, status=status)
    assert (cause in done.stderr.splitlines()[-1], done.stdout, KEY in done.stderr) == (True, "", False)


def test_a_server_that_loads_the_backend_by_itself_is_refused(servers, host):
    loading = {name: host.backend_environment()[name] for name in ("GGML_BACKEND_PATH", "LD_PRELOAD")}
    servers.script(f"os.environ.update({loading!r})")
    assert "loads the backend by itself" in servers.compare(*SHORT, status=1).stderr


@pytest.mark.parametrize(
    ("to_server", "number", "status", "message"),
    [
        (True, signal.SIGKILL, 1, "llama-server (ggml-ssd --cache-ram 0) failed: ended by signal 9"),
        (False, signal.SIGINT, 130, "interrupted"),
        (False, signal.SIGTERM, 143, ""),
    ],
)
def test_a_signal_in_mid_run_leaves_no_server(servers, cli, to_server, number, status, message):
    with cli.start(*servers.arguments(*SHORT, "--no-advice", "--soak", 10**9), **servers.variables) as process:
        try:
            assert any("--cache-ram" in line for line in process.stderr)
            while "--cache-ram" not in servers.log.read_text() and process.poll() is None:
                time.sleep(0.05)
            time.sleep(0.5)  # most often it is then generating, but the outcome is the same if it is still loading
            os.kill(servers.starts()[-1][0] if to_server else process.pid, number)
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.terminate()
    assert (process.returncode, stdout, message in stderr, "Traceback" in stderr) == (status, "", True, False)
