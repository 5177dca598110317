"""The column `floor`. No op can move its bytes faster than the device copies memory."""

import statistics
from concurrent.futures import ThreadPoolExecutor

from ggml_ssd.bench import replay, timing
from ggml_ssd.bench.runner import Cell
from ggml_ssd.interop.frameworks import Framework


def copy_rate(framework: Framework, n_thread: int) -> float:
    """Bytes a second, counting those read and those written."""
    on_cpu = framework.ordinal is None
    n_part, n_byte = (n_thread, 256 << 20) if on_cpu else (1, 1 << 30)
    source, target = (framework.empty((n_part, n_byte // 4 // n_part), "float32") for _ in range(2))
    replay.poison(framework, source)  # untouched pages would all be the same page

    def copy_part(part: int) -> None:
        replay.stream_through(framework, target[part], source[part])

    copy_part(0)  # a kernel is compiled and loaded before it is captured
    with ThreadPoolExecutor(n_part) as pool:
        spread = pool.map if on_cpu else map  # a capture belongs to its thread
        job = replay.record(framework, lambda: list(spread(copy_part, range(n_part))), 1)
        return float(2 * source.nbytes / statistics.median(timing.sample({"copy": job}, 5)["copy"]))


def floor_cell(n_byte: int, rate: float, flops: int, tflops: int | None) -> Cell:
    """`tflops` is the value of the flag, which not every benchmark has."""
    limits = [(n_byte / rate, f"the bytes moved, at the measured copy rate of {rate / 1e9:.0f} GB/s")]
    if tflops:
        limits.append((flops / tflops / 1e12, f"the products at {tflops} TFLOP/s"))
    seconds, limit = max(limits)
    return Cell(us=1e6 * seconds, detail=limit) if n_byte else Cell(detail="its inputs cannot be made here")
