"""What the PyTorch custom ops share: checks that torch.compile can trace, and the refusal of derivatives."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ggml_ssd.interop.capi import ArgumentError, UnsupportedError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)


def check_tensor(
    name: str,
    tensor: object,
    leading: tuple[str, Tensor] | None,
    axes: dict[str, int | None],
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> Tensor:
    """`leading` is the argument whose device it must be on, with its name. It reads no address and no value."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name}: expected a PyTorch tensor, got {type(tensor).__name__}")
    if leading is not None and tensor.device != leading[1].device:
        raise ArgumentError(f"{name}: is on {tensor.device}, but {leading[0]} is on {leading[1].device}")
    if tensor.dtype not in dtypes:
        raise ArgumentError(f"{name}: expected {' or '.join([str(each) for each in dtypes])}, got {tensor.dtype}")
    if tensor.ndim != len(axes) or any(
        size is not None and size != tensor.shape[axis] for axis, size in enumerate(axes.values())
    ):
        expected = ", ".join([axis if size is None else f"{axis}={size}" for axis, size in axes.items()])
        raise ArgumentError(f"{name}: expected shape [{expected}], got {list(tensor.shape)}")
    return tensor


def refuse_forward_mode(name: str) -> None:
    """PyTorch gives a custom op's outputs a tangent of zero, and shows the op none of its inputs' tangents."""
    if forward_ad._current_level >= 0:
        raise UnsupportedError(f"{name} has no forward derivative; it is for inference only")


# torch.compile traces the backward pass of any call that could have one. As an op, it fails only when it is run.
@torch.library.custom_op("ggml_ssd::refuse_backward", mutates_args=())
def _refuse(gradients: list[Tensor], name: str) -> Tensor:
    raise UnsupportedError(f"{name} has no backward pass; it is for inference only")


@_refuse.register_fake
def _describe_refusal(gradients: list[Tensor], name: str) -> Tensor:
    return gradients[0].new_empty(())


def refuse_backward(op: Any, name: str) -> None:
    def keep_shapes(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
        ctx.shapes = [each.shape if isinstance(each, Tensor) and each.requires_grad else None for each in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse(list(gradients), name)
        return tuple(None if shape is None else refusal.expand(shape) for shape in ctx.shapes)

    op.register_autograd(backward, setup_context=keep_shapes)
