"""Shapes that no kernel was tuned to."""

import re

import pytest
import random_work
from host_process import EMULATED, GPU, Child

from ggml_ssd.check.command import find_card
from ggml_ssd.spec.jobs import HOPPER

PROOF_TOLERANCE = 2.5e-4
CARDS = [
    pytest.param(EMULATED, {}, 0, id="emulated-hopper"),
    pytest.param(EMULATED, {"EMULATE_CONSUMER_CARD": "1", "EMULATE_PROCESSORS": "28"}, 1000, id="emulated-geforce"),
    pytest.param(GPU, {}, 2000, id="gpu", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("name", random_work.FAMILIES)
@pytest.mark.parametrize(("variant", "card", "first_seed"), CARDS)
def test_random_work_is_taken_and_right(host, variant, card, first_seed, name):
    """A proof's error varies with the weights. So one that comes near its tolerance would fail for some model."""
    family = random_work.FAMILIES[name]
    is_hopper = find_card("cuda").compute_capability == HOPPER if variant.on_gpu else not card
    if family.needs_hopper and not is_hopper:
        pytest.skip(f"{family.rule} needs Hopper")
    child = Child(host, variant, GGML_SSD_LOG="1", **card, **family.settings)
    log = []
    for seed in range(first_seed, first_seed + 14):
        work = family.draw(random_work.Dice(seed), 2_000_000 if variant.on_gpu else 200_000)
        log += child(random_work.check, family.rule, work)
    errors = re.findall(rf"kernel of {family.rule} .* found an NMSE of (\S+);", "\n".join(log))
    assert errors
    assert all(float(error) < PROOF_TOLERANCE / 2 for error in errors), errors
