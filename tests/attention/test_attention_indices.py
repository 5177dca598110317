"""A length, a row or a page that is past the end is refused before anything is written."""

from dataclasses import replace

import numpy as np
import pytest
from attention_harness import draw, refuse

from ggml_ssd.ops import ArgumentError, decode_attention
from ggml_ssd.ops.attention.problems import in_pages, in_rows
from ggml_ssd.ops.attention.reference import attention_reference

PLAIN = draw(4, 1, 40, 1, 2, lengths=[40, 17])


def with_entry(problem, name, place, value):
    table = getattr(problem, name).copy()
    table[place] = value
    return replace(problem, **{name: table})


WRONG = {
    "lengths: sequence 1 has 41 keys, and the cache has room for 40": with_entry(PLAIN, "lengths", 1, 41),
    "lengths: sequence 0 has -1 keys": with_entry(PLAIN, "lengths", 0, -1),
    "lengths: sequence 0 has 49 keys": with_entry(in_pages(PLAIN, 16), "lengths", 0, 49),
    "page_table: sequence 1 names 9, past the 9": with_entry(in_pages(PLAIN, 16), "page_table", (1, 1), 9),
    "kv_rows: sequence 0 names 83, past the 83": with_entry(in_rows(PLAIN), "kv_rows", (0, 39), 83),
}


@pytest.mark.parametrize("message", WRONG)
def test_it_is_refused(target, message):
    out = target.poisoned(PLAIN.q.shape, "float32")
    with pytest.raises(ArgumentError, match=f"^{message}"):
        decode_attention(**WRONG[message].arguments(target.upload), out=out.array)
    out.assert_unchanged()


@pytest.mark.parametrize(("place", "value"), [((1, 2), 99), ((0, 1), -1)], ids=["past-the-length", "negative"])
def test_an_entry_that_names_no_page(target, place, value):
    problem = with_entry(in_pages(PLAIN, 16), "page_table", place, value)
    result = decode_attention(**problem.arguments(target.upload))
    refuse(attention_reference(problem, result.plan.n_split).mismatch(target.download(result.out), "float32"))


def test_a_call_that_does_not_wait_can_be_asked_later(target):
    arguments = with_entry(PLAIN, "lengths", 1, 41).arguments(target.upload)
    result = decode_attention(**arguments, check=False)
    with pytest.raises(ArgumentError, match=r"^lengths: "):
        result.check()
    arguments["lengths"][...] = target.upload(np.int32([40, 40]))
    result.check()
