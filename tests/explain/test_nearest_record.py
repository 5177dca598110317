"""Which tuning records the library reads by itself, after an update of llama.cpp or of ggml-ssd."""

import os
from pathlib import Path

import pytest
from test_explain import RECORDS

from ggml_ssd.explain import CARDS
from ggml_ssd.hosts import cache
from ggml_ssd.hosts.probe import probe
from ggml_ssd.spec.jobs import Card
from ggml_ssd.tune import record
from ggml_ssd.tune.cards import HostCard
from ggml_ssd.tune.findings import Finding, Run


@pytest.fixture(scope="module")
def versions(host):
    found = probe(host)
    return found["version"], found["host"]["version"]


@pytest.fixture
def machine(host, versions, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.tuning_dir().mkdir(parents=True)

    class Machine:
        card, capability = "rtx-4090", 89

        def path(self, library=versions[0], llama=versions[1], code=None, name=None):
            owner = Card(name or CARDS[self.card].name, code or self.capability)
            return HostCard(owner, "", library, llama).record_file

        def write(self, *lines, **owner):
            self.path(**owner).write_text("\n".join((record.HEADER, *lines)))
            return str(self.path(**owner))

        def read(self):
            monkeypatch.setenv("GGML_SSD_EXPLAIN", str(CARDS[self.card]))
            found = probe(host)
            return found["host"]["cards"][0] | {"messages": found["messages"]}

    return Machine()


def test_the_nearest_llama_cpp_is_used_and_then_the_newest_file(machine, versions):
    same_ggml = versions[1].split()[0]
    nearest = machine.write("projection:q4_K 64", llama=f"{same_ggml} fffffff")
    os.utime(machine.write("projection:q4_K 0", llama=f"{same_ggml} 0000000"), (0, 0))
    further = machine.write("projection:q4_K 0", "router 1 8", llama="0.1.0 abc")
    machine.write("projection:q4_K 0", "router 0", llama="0.0.1 abc")
    found = machine.read()
    assert (found["records"], found["outdated_by"], found["knows_this_build"]) == (
        [nearest, further],
        "llama.cpp",
        True,
    )
    assert {"projection", "router"} <= set(found["rules"])


def test_a_record_is_old_until_each_of_its_rules_is_measured_again(machine):
    machine.write("scan 65", "projection:q4_K 64", "projection:q8_0 64", llama="0.1.0 abc")
    machine.write("scan 65")
    assert machine.read()["outdated_by"] == "llama.cpp"
    machine.write("scan 65", "projection:q4_K 32")
    assert machine.read()["outdated_by"] is None


@pytest.mark.parametrize("owner", [{"llama": "0.1.0 abc"}, {"library": "0.0.1"}], ids=["llama.cpp", "ggml-ssd"])
def test_a_wrong_rule_stays_off_until_it_passes(machine, versions, owner):
    machine.write("scan wrong", "experts wrong", **owner)
    machine.write("scan 65", "experts:q4_K 3")
    found = machine.read()
    assert (found["wrong"], {"scan", "experts"} & set(found["rules"])) == (["experts", "scan"], set())

    later = machine.path(llama=f"{versions[1]}1")  # and that holds through the next update
    record.update(later, [Finding("experts", "q4_K", [Run(3)])], found["wrong"])
    found = machine.read()
    assert (found["wrong"], {"scan", "experts"} & set(found["rules"])) == (["scan"], {"experts"})


def test_a_pass_does_not_overrule_a_nearer_failure(machine):
    machine.write("scan wrong", llama="0.1.0 abc")
    machine.write("scan 65", "passed scan", llama="0.0.1 abc")
    assert machine.read()["wrong"] == ["scan"]


@pytest.mark.parametrize("owner", [{}, {"library": "0.0.1", "llama": "0.1.0 abc", "code": 80}])
def test_version_2_serves_until_this_build_has_tuned(machine, owner):
    machine.path(**owner).write_bytes((RECORDS / "version-2.txt").read_bytes())
    found = machine.read()
    assert (found["outdated_by"], found["knows_this_build"], found["messages"]) == ("ggml-ssd", False, [])
    assert " ".join(found["rules"]) == "mixer short_mixer scan skinny projection experts decode_attention sampler"
    assert found["wrong"] == ["indexer"]


def test_this_build_comes_before_a_nearer_llama_cpp(machine):
    machine.write("router 0", library="0.0.1")
    own = machine.write("router 1 8", llama="0.1.0 abc")
    assert machine.read()["records"] == [own]


def test_hopper_takes_only_what_is_wrong_from_another_build(machine):
    machine.card, machine.capability = "h100", 90
    machine.write("router 0", "indexer wrong", library="0.0.1")
    assert {"router", "indexer"} & set(machine.read()["rules"]) == {"router"}


def test_other_cards_generations_and_files_are_not_read(machine):
    machine.write("scan wrong", code=75)
    machine.write("scan wrong", name=f"{CARDS[machine.card].name} D")
    Path(machine.write("scan wrong")).rename(f"{machine.path()}.bak")
    machine.path(llama="0.1.0 abc").mkdir()
    found = machine.read()
    assert (found["records"], found["wrong"], found["outdated_by"], found["messages"]) == ([], [], None, [])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_is_named(machine, encoding):
    machine.path().write_text(f"{record.HEADER}\nrouter 1 8\n", encoding)
    (message,) = machine.read()["messages"]
    assert message == f"{machine.path()} is not UTF-8 text, so it is ignored: if it is UTF-16, save it as UTF-8"


def test_each_bad_line_is_named_and_the_rest_is_read(machine):
    bad = ["projection:q4_K 64 warp", "projection:q8_0 64 fp8-mma", "experts:q4_K 3 on", "scan 65 cublas"]
    bad += ["skinny:q4_K 2 8 32", "skinny:q8_0 2 8,, 32", "mixer"]
    machine.path().write_text("\n".join([record.HEADER, *bad, "router 1 2,8"]), "utf-8-sig", newline="\r\n")
    found = machine.read()
    assert [each.split(" of ")[0] for each in found["messages"]] == [f"line {2 + index}" for index in range(len(bad))]
    assert found["rules"] == ["mixer", "short_mixer", "scan", "router", "indexer", "sampler"]
