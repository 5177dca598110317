"""Humming's column, with a plain layer in Humming's place: its kernels need a GPU."""

import importlib.util
from unittest import mock

import pytest
from host_process import CPU, Child

from ggml_ssd.errors import UserError
from ggml_ssd.ops.linear import humming
from ggml_ssd.ops.registry import specs
from ggml_ssd.spec import Row
from ggml_ssd.spec.place import Place

pytest.importorskip("torch")


class PlainLayer:
    """It is its own schema."""

    gain = 1

    def __init__(self, n_row, n_column, config, torch_dtype):
        assert n_row % 64 == 0
        self.weight_schema = self

    def to(self, device):
        return self

    def quant_tensor(self, tensor, schema, dtype):
        return {"weight": tensor.to(dtype)}

    def dequant_tensors(self, tensors):
        return tensors["weight"].float()

    def load_from_tensors(self, tensors):
        self.loaded = tensors["weight"]

    def transform(self):
        self.weight = self.gain * self.loaded.float().T

    def __call__(self, x, tuning_config):
        return (x.float() @ self.weight).to(x.dtype)


def measure(_device, host, shape, kind, gain=1):
    work = specs()["skinny"].workload(Row(shape, {"type": kind}, 3)).at(Place("cpu", host, n_thread=1))
    with (
        mock.patch.object(humming, "_layer_class", return_value=PlainLayer),
        mock.patch.object(humming, "_tuning"),
        mock.patch.object(PlainLayer, "gain", gain),
    ):
        return humming._prepare(work)[1]


def test_its_result_is_held_to_float64(host):
    assert 1e-9 < Child(host, CPU)(measure, host, "192x256", "q4_0").nmse < 1e-6  # F16's roundings


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("192x256", "q4_0", 2), "NMSE"), (("192x256", "q8_0"), "only for q4_0"), (("8x256", "q4_0"), "failed")],
)
def test_what_goes_wrong(host, arguments, words):
    with pytest.raises(UserError, match=words):
        Child(host, CPU)(measure, host, *arguments)


@pytest.mark.skipif(bool(importlib.util.find_spec("humming")), reason="Humming is installed")
@pytest.mark.parametrize("op", ["skinny", "projection"])
def test_it_names_the_extra(op):
    with pytest.raises(UserError, match=r"ggml-ssd\[humming\]"):
        specs()[op].columns["humming"].start(Place("cpu"), None)
