"""What to pin and to fetch, the window's size, and the memory that Linux says there is."""

import ctypes
import random
from ctypes import c_bool, c_char_p, c_double, c_int64

import pytest
from emulated import emulated_library_path

MIB, GIB = 2**20, 2**30
MEMINFO = {"proc/meminfo": f"MemTotal: {64 * MIB} kB\nMemFree: 5 kB\nMemAvailable: {40 * MIB} kB\n"}


def function(name, result, *parameters):
    return ctypes.CFUNCTYPE(result, *parameters)((f"ggml_ssd_{name}", ctypes.CDLL(emulated_library_path())))


@pytest.mark.parametrize(
    ("gib", "total", "available", "is_pinned", "method"),
    [
        (10, 32, 26, False, "pinned"),
        (23, 32, 26, False, "staged"),
        (23, 32, 26, True, "pinned"),
        (25, 32, 26, True, "staged"),
        (100, 128, 110, False, "staged"),  # a larger machine keeps more in reserve
        (32, 32, 26, False, "staged"),
        (33, 32, 26, True, "host"),
    ],
)
def test_weights_are_pinned_where_a_reserve_is_left(gib, total, available, is_pinned, method):
    choose = function("upload_method", c_char_p, c_int64, c_int64, c_int64, c_bool)
    assert choose(gib * GIB, total * GIB, available * GIB, is_pinned).decode() == f"{method}_bytes"


@pytest.mark.parametrize(
    ("tokens_of_expert", "unused", "is_worth"),
    [(15.9, 0, False), (16, 0, True), (16, 0.1, False), (96, 0.1, True), (96, 0.5, False), (float("inf"), 1, False)],
)
def test_a_tensor_is_fetched_ahead_if_nearly_all_of_it_will_be_used(tokens_of_expert, unused, is_worth):
    assert function("is_worth_fetching", c_bool, c_double, c_double)(tokens_of_expert, unused) == is_worth


def test_a_window_leaves_its_margin_keeps_to_its_limit_and_settles():
    size, rng = function("window_bytes", c_int64, c_int64, c_int64, c_int64, c_bool), random.Random(0)
    assert size(0, 70 * GIB, 2 * GIB, False) == 2 * GIB
    assert [size(0, GIB, 2 * GIB, is_rehearsed) for is_rehearsed in (False, True)] == [0, 768 * MIB]
    assert size(0, 128 * MIB, MIB, True) == size(GIB, 70 * GIB, 0, True) == 0
    for _ in range(5000):
        limit, free, is_rehearsed = rng.randrange(3000) * MIB, int(2 ** rng.uniform(20, 35)), rng.random() < 0.5
        present = rng.choice((0, rng.randint(0, limit // MIB) * MIB))
        chosen = size(present, free, limit, is_rehearsed)
        left = present + free - chosen
        assert 0 <= chosen <= limit
        assert chosen == 0 or left >= (256 if is_rehearsed else 4096) * MIB - 64 * MIB * (chosen == present)
        assert size(chosen, left, limit, is_rehearsed) == chosen


def _group(folder, limit, used, cached, *, names=("memory.max", "memory.current", "")):
    stat = f"anon 7\n{names[2]}inactive_file {(cached - 1) * GIB}\n{names[2]}active_file {GIB}\n"
    files = {names[0]: limit if limit == "max" else limit * GIB, names[1]: used * GIB, "memory.stat": stat}
    return {f"sys/fs/cgroup/{folder}/{name}": f"{text}\n" for name, text in files.items()}


VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
HIGH = ("memory.high", "memory.current", "")


@pytest.mark.parametrize(
    ("groups", "files", "total", "available"),
    [
        ("", {}, 64, 40),
        ("0::/a\n", _group("a", "max", 9, 1), 64, 40),
        ("0::/\n", _group("", 16, 12, 10), 16, 14),
        ("0::/a/b\n", _group("a/b", 32, 2, 1) | _group("a", 20, 18, 1), 20, 3),
        ("0::/a\n", _group("a", 8, 10, 1, names=HIGH), 8, 0),
        ("0::/a\n", _group("a", 100, 2, 1), 64, 40),
        ("5:cpu:/x\n4:blkio,memory:/docker/1\n0::/\n", _group("memory", 16, 12, 10, names=VERSION_1), 16, 14),
        ("nonsense", {"sys/fs/cgroup/memory.max": "-3"}, 64, 40),
    ],
)
def test_the_tightest_limit_counts_and_the_page_cache_is_available(tmp_path, groups, files, total, available):
    for name, text in (MEMINFO | {"proc/self/cgroup": groups} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_memory(tmp_path) == [total * GIB, available * GIB]


def test_a_machine_that_says_nothing_has_no_memory_to_spare(tmp_path):
    assert read_memory(tmp_path) == [2**63 - 1, 0]


def read_memory(root):
    memory = (c_int64 * 2)()
    function("read_memory", None, c_char_p, type(memory))(bytes(root), memory)
    return list(memory)
