"""A problem as llama.cpp's nodes: a GATED_DELTA_NET, or the whole mixer around one."""

import math

import numpy as np

from ggml_ssd.ggml.caches import Cells
from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.interop.capi import UnsupportedError
from ggml_ssd.ops.delta_net.problems import CONV_WIDTH, HEAD_DIM, Floats, Mixer, Problem
from ggml_ssd.ops.delta_net.reference import Outputs


def _node(graph: Graph, problem: Problem, *sources: Tensor) -> Tensor:
    """`sources` are q, k, v, g, beta and the first states."""
    # Older hosts have the function with other arguments, and would abort. They also lack this one.
    if not hasattr(graph.api, "ggml_flash_attn_ext_rows"):
        raise UnsupportedError("this llama.cpp has no ggml_gated_delta_net that takes a number of snapshots")
    return graph.op("gated_delta_net", *sources, problem.n_snapshot)


def add_delta_net(graph: Graph, problem: Problem) -> Tensor:
    """The node has every token's output, and then the snapshots."""
    if problem.state is None or problem.mapping != "tiled":
        raise ValueError("GATED_DELTA_NET needs a first state, and tiles its key heads")
    arrays = (problem.q, problem.k, problem.v, problem.g, problem.beta[..., None], problem.first_rows(problem.state))
    return graph.output(_node(graph, problem, *map(graph.input, arrays)))


def split_outputs(node: Floats, problem: Problem) -> Outputs:
    """From the values of `add_delta_net`'s node."""
    shape, (out, snapshots) = problem.shape, np.split(node, [problem.v.size])
    states = snapshots.reshape(-1, shape.n_seq, shape.n_head, HEAD_DIM, HEAD_DIM)
    return Outputs(out.reshape(problem.v.shape), states[: shape.n_token])


def _unit_length(graph: Graph, problem: Problem, heads: Tensor, epsilon: float) -> Tensor:
    """Qwen3-Next groups its heads, which it does by repeating the keys."""
    shape = problem.shape
    unit = graph.op("scale", graph.op("rms_norm", heads, epsilon / HEAD_DIM), HEAD_DIM**-0.5)
    if problem.mapping == "tiled":
        return unit
    n_row = shape.n_seq * shape.n_token
    once = graph.reshape(unit, n_row, shape.n_key_head, 1, HEAD_DIM)
    repeated = graph.op("repeat_4d", once, HEAD_DIM, shape.n_head // shape.n_key_head, shape.n_key_head, n_row)
    return graph.reshape(repeated, *problem.v.shape)


def add_mixer(graph: Graph, problem: Problem, mixer: Mixer, cells: Cells) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the output, and the caches of histories and of states."""
    if problem.state is None or problem.ids is None:
        raise ValueError("a mixer in the host needs a cache of states, and ids")
    shape, op, constant = problem.shape, graph.op, graph.input
    tokens, n_channel, n_kept = (shape.n_seq, shape.n_token), shape.n_channel, CONV_WIDTH - 1
    histories, states, ids = constant(mixer.history), constant(problem.state), constant(problem.ids)

    def gather(cache: Tensor, *axes: int) -> Tensor:
        graph.expand(rows := op("get_rows", graph.reshape(cache, len(mixer.history), math.prod(axes)), ids))
        return graph.reshape(rows, shape.n_seq, *axes)

    history, state = gather(histories, n_channel, n_kept), gather(states, *problem.state.shape[1:])
    qkv = constant(np.concatenate((problem.q, problem.k, problem.v), axis=2).reshape(*tokens, n_channel))
    window = op("concat", history, op("transpose", qkv), 0)
    cells.store_histories(graph, window, histories, n_channel, n_kept)
    active = op("silu", op("ssm_conv", window, constant(mixer.conv_weights)))
    q, k, v = (
        graph.view(active, (*tokens, n, HEAD_DIM), (shape.n_token * n_channel, n_channel, HEAD_DIM), first * HEAD_DIM)
        for first, n in ((0, shape.n_key_head), (shape.n_key_head,) * 2, (2 * shape.n_key_head, shape.n_head))
    )
    q, k = (_unit_length(graph, problem, heads, mixer.epsilon) for heads in (q, k))

    g = op("mul", op("softplus", op("add", constant(problem.g[..., 0]), constant(mixer.dt_bias))), constant(mixer.A))
    beta = op("sigmoid", constant(problem.beta[..., None]))
    node = _node(graph, problem, q, k, v, graph.reshape(g, *problem.g.shape), beta, state)
    cells.store_states(graph, node, states, problem.state[0].size)

    row = shape.n_head * HEAD_DIM
    y = graph.view(node, problem.v.shape, (shape.n_token * row, row, HEAD_DIM))
    normed = op("mul", op("rms_norm", y, mixer.epsilon), constant(mixer.norm_weights))
    return graph.output(op("mul", normed, op("silu", constant(mixer.z)))), histories, states
