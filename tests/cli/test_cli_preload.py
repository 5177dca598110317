"""LD_PRELOAD, without which most tools would not load the backend."""

import json
import os
import shutil

import pytest

from ggml_ssd import library
from ggml_ssd.hosts import Host

SHOW = "print(os.environ['LD_PRELOAD'])"


@pytest.fixture
def awkward_library(cli):
    """A backend in a folder that LD_PRELOAD cannot name."""
    folder = cli.folder / "my libs: new"
    folder.mkdir()
    shutil.copy(library.preload_path(), folder)
    (folder / library.LIBRARY_NAME).symlink_to(library.library_path())
    return folder / library.LIBRARY_NAME


@pytest.mark.parametrize(
    ("before", "kept"),
    [("", ""), ("libm.so.6", "libm.so.6:"), ("libm.so.6 libdl.so.2", "libm.so.6 libdl.so.2:")],
)
def test_the_users_own_come_first(cli, before, kept):
    cli.program("path/llama-cli", SHOW)
    done = cli("run", "--", "llama-cli", LD_PRELOAD=before)
    assert done.stdout == kept + cli("path", "--preload").stdout
    assert not done.stderr


def test_stock_runs_are_stock_in_a_shell_that_sets_the_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("GGML_BACKEND_PATH", str(library.library_path()))
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6 /old/libggml-ssd-preload.so:libdl.so.2")
    host = Host(tmp_path, tmp_path)
    assert "GGML_BACKEND_PATH" not in host.environment()
    assert host.environment()["LD_PRELOAD"] == "libm.so.6:libdl.so.2"
    assert host.backend_environment()["LD_PRELOAD"].count(library.PRELOAD_NAME) == 1
    monkeypatch.setenv("LD_PRELOAD", str(library.preload_path()))
    assert "LD_PRELOAD" not in host.environment()


def test_a_renamed_backend_is_known_as_ours(monkeypatch, tmp_path):
    (tmp_path / "new.so").touch()
    for name in ("GGML_SSD_LIBRARY", "GGML_BACKEND_PATH"):
        monkeypatch.setenv(name, str(tmp_path / "new.so"))
    assert "GGML_BACKEND_PATH" not in Host(tmp_path, tmp_path).environment()


@pytest.mark.parametrize(("cache", "place"), [("cache", "cache"), ("my cache", "temporary")])
def test_a_path_with_a_space_or_colon_gets_a_link(cli, awkward_library, cache, place):
    (cli.folder / "temporary").mkdir()
    cli.program("path/llama-cli", "print(open('/proc/self/maps').read())")
    variables = {"XDG_CACHE_HOME": cli.folder / cache, "TMPDIR": cli.folder / "temporary"}
    variables["GGML_SSD_LIBRARY"] = awkward_library
    assert json.loads(cli("path", "--json", **variables).stdout)["preload"].startswith(str(cli.folder / place))
    done = cli("run", "--", "llama-cli", **variables)
    assert str(awkward_library.with_name(library.PRELOAD_NAME)) in done.stdout
    assert not done.stderr


def test_no_link_goes_where_others_can_write(cli, awkward_library):
    shared = cli.folder / f"ggml-ssd-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    variables = {"XDG_CACHE_HOME": cli.folder / "my cache", "TMPDIR": cli.folder, "GGML_SSD_LIBRARY": awkward_library}
    assert "set XDG_CACHE_HOME" in cli.error("path", "--preload", **variables)
    assert not any(shared.iterdir())
