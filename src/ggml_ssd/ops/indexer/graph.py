"""The scoring and choice of pages, as the nodes that llama.cpp makes for a batch of MiniMax-M3."""

from ggml_ssd.ggml.graph import POOL_MAX, PRECISION_F32, Graph, Tensor
from ggml_ssd.ops.indexer.planning import PAGE_KEYS, SELECTED_PAGES
from ggml_ssd.ops.indexer.reference import Chain


def add_chain(graph: Graph, chain: Chain) -> Tensor:
    """Gives the scores before the bias, [token, head, page]."""
    (n_token, n_head, head_dim), n_position, n_page = chain.q.shape, len(chain.cells), chain.bias.shape[1]
    gathered = graph.op("get_rows", graph.input(chain.keys), graph.input(chain.cells))
    products = graph.op("mul_mat", gathered, graph.reshape(graph.input(chain.q), n_token * n_head, head_dim))
    graph.amend("prec_set_acc", products, PRECISION_F32)
    mask = graph.view(graph.input(chain.mask), (n_token, 1, n_position), (n_position, n_position))
    masked = graph.op("add_inplace", graph.reshape(products, n_token, n_head, n_position), mask)
    pooled = graph.output(graph.op("pool_2d", masked, POOL_MAX, PAGE_KEYS, 1, PAGE_KEYS, 1, 0, 0))
    biased = graph.op("add", pooled, graph.view(graph.input(chain.bias), (n_token, 1, n_page), (n_page, n_page)))
    graph.output(graph.op("top_k", biased, min(SELECTED_PAGES, n_page)))
    return pooled
