"""The backend works inside the RPC server, for a client that is stock."""

import pytest
from tool_runner import LONG, N_MAMBA_LAYER, PERPLEXITY_TOLERANCE


def test_rpc_server_takes_a_clients_scans(each_device, measured):
    device = "CUDA0" if each_device.on_gpu else "CPU"
    with each_device.serve("ggml-rpc-server", "--device", device, "--threads", 2) as (port, server):
        remote = ("--rpc", f"127.0.0.1:{port}", "--device", "RPC0", "-ngl", 99)
        client = each_device.perplexity(*LONG, *remote, stock=True)
    stock = each_device.stock_perplexity(*LONG)
    measured(f"stock alone {stock}, over RPC {client.perplexity}, in the server {server.paths}, mixers {server.mixers}")
    assert server.paths == server.mixers == {each_device.path: 8 * N_MAMBA_LAYER * client.n_run}
    assert client.perplexity == pytest.approx(stock, rel=PERPLEXITY_TOLERANCE)
