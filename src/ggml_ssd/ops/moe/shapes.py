"""The sizes and forms of a layer of experts."""

from dataclasses import dataclass
from typing import NamedTuple

from ggml_ssd.ggml.glu import GLUS

# What lies between the up and the down product, unless it is one of the GLUS of two products.
ALONE = "alone"  # there is only the up product
SQUARED_RELU = "squared ReLU"
MERGED = "merged gate"  # SwiGLU of the halves of one
GELU = "GELU"  # the rule folds no such function in


class Shape(NamedTuple):
    n_expert: int
    n_used: int
    n_embd: int  # the up product's columns
    n_ff: int  # its rows
    n_token: int
    n_out: int = 0  # the down product's rows; 0: n_embd


@dataclass(frozen=True)
class Form:
    activation: str = ALONE
    scales: bool = False
    biases: bool = False
    input_by_slot: bool = False  # and not one row for all of a token's experts

    @property
    def is_gated(self) -> bool:
        return self.activation in (*GLUS, MERGED)
