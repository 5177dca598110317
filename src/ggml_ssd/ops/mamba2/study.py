"""The scan, for `ggml-ssd precision`."""

from functools import partial

from ggml_ssd.ggml.graph import Graph, Tensor
from ggml_ssd.interop.frameworks import Framework, NumPy, framework_for
from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.ops.mamba2.emulation import FORMATS, emulate
from ggml_ssd.ops.mamba2.graph import add_scan, split_outputs
from ggml_ssd.ops.mamba2.launch import scan
from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.ops.mamba2.problems import VALUE_RANGES, Floats, Problem, parse_sizes
from ggml_ssd.ops.mamba2.reference import Outputs, reference
from ggml_ssd.precision.formats import Format
from ggml_ssd.precision.study import Study, Subject


def _run_ours(framework: Framework, path: str, precision: str, problem: Problem) -> Outputs:
    result = scan(**problem.arguments(framework.upload), path=path, precision=precision)
    return Outputs(*map(framework.download, result))


class ScanStudy(Study[Problem]):
    default_shape = "4x80x2x128"
    value_ranges = tuple(VALUE_RANGES)
    stock_bound = bounds.FAST
    formats = FORMATS

    def _parse(self, shape: str) -> tuple[dict[str, int], str]:
        sizes = parse_sizes(shape)
        named = dict(zip(("n_head", "head_dim", "n_group", "d_state"), sizes, strict=True))
        return named, "{} heads x {}, {} groups, d_state {}".format(*sizes)

    def _problem(self, values: str, n_token: int) -> Problem:
        n_head, head_dim, n_group, d_state = self.sizes.values()
        return VALUE_RANGES[values](Shape(n_head, head_dim, n_group, d_state, n_token))

    def _reference(self, problem: Problem) -> Outputs:
        return reference(problem)

    def _emulate(self, problem: Problem, form: Format) -> Outputs:
        return emulate(problem, form)

    def _add_our_paths(self, device: str) -> None:
        def add(name: str, framework: Framework, path: str, precision: str) -> None:
            run = partial(_run_ours, framework, path, precision)
            self._add(Subject(name, "ours", bounds.bound(path, precision), run))

        if device == "cuda":
            framework = framework_for(device)
            for precision, suffix in (("fast", ""), ("strict", "-strict")):
                for path in ("fused", "gemm"):
                    add(path + suffix, framework, path, precision)
        add("cpu", NumPy(), "cpu", "fast")

    def _node(self, graph: Graph, problem: Problem) -> Tensor:
        return add_scan(graph, problem)

    def _split(self, node: Floats, problem: Problem) -> Outputs:
        return split_outputs(node, problem.shape)
