"""The gated delta rule, for `ggml-ssd precision`."""

from functools import partial

from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.interop.frameworks import Framework, framework_for
from ggml_ssd.ops.delta_net import bounds
from ggml_ssd.ops.delta_net.emulation import FORMATS, emulate
from ggml_ssd.ops.delta_net.graph import add_delta_net, split_outputs
from ggml_ssd.ops.delta_net.hard_inputs import VALUE_RANGES
from ggml_ssd.ops.delta_net.launch import delta_rule
from ggml_ssd.ops.delta_net.problems import Floats, Problem, Shape, parse_heads
from ggml_ssd.ops.delta_net.reference import Outputs, reference
from ggml_ssd.precision.formats import Format
from ggml_ssd.precision.study import Study, Subject

_WARPS = {"chunked": 4, "chunked-mma": 2}  # the widest block, which has wgmma on Hopper, and one too narrow for it


def _run_ours(framework: Framework, n_warp: int, problem: Problem) -> Outputs:
    arrays = {name: framework.upload(getattr(problem, name)) for name in ("q", "k", "v", "g", "beta", "state")}
    result = delta_rule(**arrays, n_warp=n_warp)
    return Outputs(framework.download(result.out), framework.download(result.states))


class DeltaNetStudy(Study[Problem]):
    default_shape = "1x2"
    value_ranges = tuple(VALUE_RANGES)
    stock_bound = bounds.CHUNKED
    formats = FORMATS

    def _parse(self, shape: str) -> tuple[dict[str, int], str]:
        n_key_head, n_head = parse_heads(shape)
        return {"n_key_head": n_key_head, "n_head": n_head}, f"{n_key_head} key and {n_head} value heads x 128"

    def _problem(self, values: str, n_token: int) -> Problem:
        return VALUE_RANGES[values](Shape(self.sizes["n_key_head"], self.sizes["n_head"], n_token)).problem

    def _reference(self, problem: Problem) -> Outputs:
        return reference(problem)

    def _emulate(self, problem: Problem, form: Format) -> Outputs:
        return emulate(problem, form)

    def _add_our_paths(self, device: str) -> None:
        if device != "cuda":
            self.dropped[", ".join(_WARPS)] = "they need a GPU"
            return
        for name, n_warp in _WARPS.items():
            self._add(Subject(name, "ours", bounds.CHUNKED, partial(_run_ours, framework_for(device), n_warp)))

    def _node(self, graph: Graph, problem: Problem) -> Tensor:
        return add_delta_net(graph, problem)

    def _split(self, node: Floats, problem: Problem) -> Outputs:
        return split_outputs(node, problem)
