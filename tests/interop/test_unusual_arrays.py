"""An array whose memory does not hold its values is refused by name, whichever library leads the call."""

import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from ggml_ssd import scan
from ggml_ssd.ops import ArgumentError, Device, Shape, plan
from ggml_ssd.ops.mamba2.problems import draw

PROBLEM = draw(Shape(2, 16, 1, 16, 8))


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def arguments(request):
    return PROBLEM.arguments(request.param)


def tensor(name):
    return torch.tensor(getattr(PROBLEM, name))


UNUSUAL = {
    "negated": lambda values: torch._neg_view(-values),
    "conjugate": lambda values: torch.complex(values, values).conj(),
    "sparse": torch.Tensor.to_sparse,
    "zeros-without-memory": lambda values: torch._efficientzerotensor(values.shape),
    "fake": lambda values: FakeTensorMode().from_tensor(values),
    "needs-gradient": torch.Tensor.requires_grad_,
    "masked": lambda values: np.ma.masked_less(values.numpy(), 0),
    "big-endian": lambda values: values.numpy().astype(">f4"),
    "big-endian-bf16": lambda values: values.numpy().astype(np.dtype(ml_dtypes.bfloat16).newbyteorder()),
}


@pytest.mark.parametrize("name", ["B", "state"])
@pytest.mark.parametrize("kind", UNUSUAL)
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_an_input(arguments, kind, name):
    with pytest.raises(ArgumentError, match=f"^{name}: "):
        scan(**arguments | {name: UNUSUAL[kind](tensor(name))})


def test_a_negated_output(arguments):
    with pytest.raises(ArgumentError, match=r"^out: is a negated view"):
        scan(**arguments, out=torch._neg_view(tensor("x")))


def test_a_dual_tensor(arguments):
    with forward_ad.dual_level(), pytest.raises(ArgumentError, match=r"^B: .*no forward derivative"):
        scan(**arguments | {"B": forward_ad.make_dual(tensor("B"), tensor("B"))})


TRANSFORMS = {
    "functionalize": lambda function, value: torch.func.functionalize(function)(value),
    "vmap": lambda function, value: torch.vmap(function)(value[None]),
    "jvp": lambda function, value: torch.func.jvp(function, (value,), (value,)),
    "vjp": torch.func.vjp,
    "trace": torch.jit.trace,
    "make_fx": lambda function, value: make_fx(function)(value),
}


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_a_transform(arguments, kind):
    def function(state):
        return torch.as_tensor(scan(**arguments | {"state": state}).y)

    with warnings.catch_warnings(), pytest.raises(ArgumentError):  # noqa: PT012
        warnings.simplefilter("ignore")
        TRANSFORMS[kind](function, tensor("state"))


def test_autograd_knows_that_an_output_was_overwritten(arguments):
    out = tensor("x")
    loss = (torch.ones((), requires_grad=True) * out).sum()
    scan(**arguments, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_needs_no_derivative_is_read():
    wanted = scan(**PROBLEM.arguments()).y
    with torch.no_grad():
        result = scan(**PROBLEM.arguments(lambda values: torch.nn.Parameter(torch.from_numpy(values))))
    with torch.inference_mode():
        scan(**PROBLEM.arguments(torch.tensor), out=(out := tensor("x")))
    assert np.array_equal(result.y, wanted)
    assert np.array_equal(out, wanted)


def test_a_device_that_does_not_fit_its_struct():
    with pytest.raises(ArgumentError, match=r"^n_processor: "):
        plan(PROBLEM.shape, Device(90, 2**32 + 132, 227 << 10))
