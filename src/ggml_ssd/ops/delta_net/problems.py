"""A gated delta rule's inputs as NumPy arrays, and random ones."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.console import parse_shape
from ggml_ssd.errors import require

HEAD_DIM = 128
CONV_WIDTH = 4

MODELS = {"qwen-35b": (16, 32), "qwen-27b": (16, 48)}
SHAPE_FORM = "KEY_HEADSxHEADS"

Floats = NDArray[np.floating[Any]]
Mapping = Literal["tiled", "grouped"]  # value head h reads key head h % n_key_head, or h // (n_head / n_key_head)


@dataclass(frozen=True)
class Shape:
    n_key_head: int
    n_head: int
    n_token: int  # of each sequence
    n_seq: int = 1
    gates_channels: bool = False  # KDA's gate for each key channel

    @property
    def n_channel(self) -> int:
        """Of q, k and v together."""
        return (2 * self.n_key_head + self.n_head) * HEAD_DIM


@dataclass(frozen=True)
class Mixer:
    """What a layer adds. q, k and v are convolved, q and k are normalised, beta is a logit, g is alpha, and the output
    is normalised and gated. Channels are those of q, then k, then v."""

    conv_weights: Floats  # [n_channel, 4]
    history: Floats  # [n_slot, n_channel, 3]
    A: Floats  # [n_head]
    dt_bias: Floats  # [n_head], or [n_head, 128] with a gate for each channel
    norm_weights: Floats  # [128]
    z: Floats  # as v
    epsilon: float = 1e-6  # of all three norms
    gate_is_sigmoid: bool = False  # and not SiLU


@dataclass(frozen=True)
class Problem:
    q: Floats  # [n_seq, n_token, n_key_head, 128]
    k: Floats
    v: Floats  # [n_seq, n_token, n_head, 128]
    g: Floats  # [n_seq, n_token, n_head, 1 or 128], the log of the decay
    beta: Floats  # [n_seq, n_token, n_head]
    state: Floats | None = None  # [n_slot, n_head, value channel, key channel]
    ids: NDArray[np.int32] | None = None  # [n_seq], slots of the state and the history; a negative one stands for zeros
    n_snapshot: int = 1
    mapping: Mapping = "tiled"
    scale: float = HEAD_DIM**-0.5
    mixer: Mixer | None = None

    @property
    def shape(self) -> Shape:
        n_seq, n_token, n_head, _ = self.v.shape
        return Shape(self.k.shape[2], n_head, n_token, n_seq, self.g.shape[3] > 1)

    def key_heads(self) -> NDArray[np.intp]:
        """The one that each value head reads."""
        n_key_head, heads = self.k.shape[2], np.arange(self.v.shape[2])
        return np.asarray(heads % n_key_head if self.mapping == "tiled" else heads // (len(heads) // n_key_head))

    def first_rows(self, cache: Floats) -> Floats:
        """Each sequence's row of the states or the histories."""
        ids = np.arange(len(self.v)) if self.ids is None else self.ids
        rows = cache[np.maximum(ids, 0)]
        rows[ids < 0] = 0
        return rows

    def first_states(self) -> Floats:
        if self.state is None:
            return np.zeros((len(self.v), *self.v.shape[2:], self.k.shape[3]), np.float32)
        return self.first_rows(self.state)


def parse_heads(text: str) -> tuple[int, int]:
    n_key_head, n_head = parse_shape(text, SHAPE_FORM, MODELS)
    require(n_head % n_key_head == 0, f"the key heads of {text} do not divide its heads")
    return n_key_head, n_head


def unit_length(x: Floats) -> Floats:
    return np.asarray(x / np.linalg.norm(x.astype(np.float64), axis=-1, keepdims=True), np.float32)


def draw(shape: Shape, g: tuple[float, float] = (-0.2, 0), n_slot: int | None = None, seed: int = 0) -> Problem:
    """q and k have unit length, v and the first states are standard normal, and g and beta are uniform."""
    rng, tokens = np.random.default_rng(seed), (shape.n_seq, shape.n_token)
    q, k = (unit_length(rng.standard_normal((*tokens, shape.n_key_head, HEAD_DIM), np.float32)) for _ in "qk")
    return Problem(
        q,
        k,
        rng.standard_normal((*tokens, shape.n_head, HEAD_DIM), np.float32),
        rng.uniform(*g, (*tokens, shape.n_head, HEAD_DIM if shape.gates_channels else 1)).astype(np.float32),
        rng.random((*tokens, shape.n_head), np.float32),
        rng.standard_normal((n_slot or shape.n_seq, shape.n_head, HEAD_DIM, HEAD_DIM), np.float32),
    )


def draw_mixer(shape: Shape, n_slot: int | None = None, seed: int = 0) -> Problem:
    """A layer whose projections are standard normal, and whose heads forget in a few tokens or in hundreds."""
    rng, tokens, n_slot = np.random.default_rng(seed), (shape.n_seq, shape.n_token), n_slot or shape.n_seq

    def normal(*axes: int) -> Floats:
        return rng.standard_normal(axes, np.float32)

    n_gate = HEAD_DIM if shape.gates_channels else 1
    dt_bias = rng.uniform(-6.9, -2.3, (shape.n_head, n_gate)).astype(np.float32)
    mixer = Mixer(
        conv_weights=normal(shape.n_channel, CONV_WIDTH) / np.float32(2),
        history=normal(n_slot, shape.n_channel, CONV_WIDTH - 1),
        A=rng.uniform(-16, -1, shape.n_head).astype(np.float32),
        dt_bias=dt_bias if shape.gates_channels else dt_bias[:, 0],
        norm_weights=rng.uniform(0.5, 1.5, HEAD_DIM).astype(np.float32),
        z=normal(*tokens, shape.n_head, HEAD_DIM),
        gate_is_sigmoid=shape.gates_channels,
    )
    q, k, v = (normal(*tokens, n, HEAD_DIM) for n in (shape.n_key_head, shape.n_key_head, shape.n_head))
    g, beta = normal(*tokens, shape.n_head, n_gate), normal(*tokens, shape.n_head)
    return Problem(q, k, v, g, beta, normal(n_slot, shape.n_head, HEAD_DIM, HEAD_DIM), mixer=mixer)
