"""Time a kernel beside stock's and other peers: the scan, or one named by a flag.

columns:
  stock                    the host's own nodes
  host                     ours, attached to that host
  fused, gemm, strict      ours through the C API, replayed from a CUDA graph (needs CuPy or PyTorch)
  fused-mma, gemm-strict   the same; only on request
  cpu                      ours through the C API, on CPU threads
  triton-f32, triton-bf16  mamba_ssm's kernels (the extra ggml-ssd[triton]); they are compiled and tuned first
  floor                    the F32 bytes that must be moved, at the device's measured copy rate

columns with --projection, all in the host:
  stock                              the host's own product
  wgmma, cublas                      ours in 16 bits
  fp8-cublas, fp8-mma, fp8-scalar    ours in FP8
  auto, on, fp8                      ours on the path that this value of GGML_SSD_PROJECTION picks; only on request

columns with --attention:
  stock, host, floor   as for the scan
  op                   ours through the C API, replayed from a CUDA graph (needs CuPy or PyTorch)

columns with --indexer:
  stock, host          the host's chain of nodes, as it is and with ours attached
  f16, e4m3            ours through the C API, on keys of that type (needs CuPy or PyTorch)
  f16-128, e4m3-128    the same with 128 pages in each task, and not the plan's number

Each is checked against float64 before it is timed, and a failure makes the exit status 1.

examples:
  ggml-ssd bench
  ggml-ssd bench --columns stock fused --shapes nano-9b 32x64x1x128 --tokens 2048
  ggml-ssd bench --mixer --tokens 2048
  ggml-ssd bench --projection --types f8_e4m3 --shapes 10240x5120 --tokens 512
  ggml-ssd bench --attention --shapes 32x8x1 --tokens 8192
  ggml-ssd bench --indexer --shapes 32768x4 --tokens 512
  ggml-ssd bench --device cpu --threads 8
"""

import argparse
import dataclasses

from ggml_ssd.bench.indexer.settings import DEFAULT_SHAPES as INDEXER_SHAPES
from ggml_ssd.bench.settings import (
    COLUMNS,
    DEFAULT_SAMPLES,
    DEFAULT_SHAPES,
    DEFAULT_TOKENS,
    MIXER_COLUMNS,
    ON_REQUEST,
    Settings,
)
from ggml_ssd.commands import _attention_bench, _indexer_bench, _projection_bench, positive_int, print_json
from ggml_ssd.commands._bench_options import check_columns, count_threads, nothing_to_time
from ggml_ssd.commands._scan_study import (
    add_common_arguments,
    choose_device,
    parse_sizes,
    print_table,
    use_one_blas_thread,
)
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import find_host


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--mixer", action="store_true", help="time all between a layer's projections; has stock, host and floor"
    )
    subject.add_argument("--projection", action="store_true", help="time products of weights and activations")
    subject.add_argument("--attention", action="store_true", help="time decode attention; --tokens gives the keys")
    subject.add_argument("--indexer", action="store_true", help="time the page indexer; --tokens gives the queries")
    parser.add_argument(
        "--types",
        nargs="+",
        metavar="TYPE",
        help=f"of the weights, with --projection (default: {' '.join(_projection_bench.DEFAULT_TYPES)})",
    )
    parser.add_argument("--columns", nargs="+", metavar="NAME", help="of those above (default: all for the device)")
    parser.add_argument(
        "--shapes",
        nargs="+",
        metavar="SHAPE",
        help=f"a model's name or HEADSxDIMxGROUPSxSTATE (default: {' '.join(DEFAULT_SHAPES)}); "
        f"with --projection, ROWSxCOLUMNS (default: {' '.join(_projection_bench.DEFAULT_SHAPES)}); "
        "with --attention, HEADSxKV_HEADSxQUERIES[xSEQUENCES] "
        f"(default: {' '.join(_attention_bench.DEFAULT_SHAPES)}); "
        f"with --indexer, KEYSxHEADS (default: {' '.join(INDEXER_SHAPES)})",
    )
    parser.add_argument("--samples", type=positive_int, metavar="N", help="timings behind each median")
    parser.add_argument("--threads", type=positive_int, metavar="N", help="for every CPU column (default: one a core)")
    parser.add_argument(
        "--triton-chunks",
        nargs="+",
        type=int,
        choices=[64, 128, 256, 512],
        default=[128, 256],
        metavar="N",
        help="Triton's chunk sizes, of which the quickest is reported (default: 128 256)",
    )
    add_common_arguments(parser)


def _settings(args: argparse.Namespace, device: str) -> Settings:
    known, place = (MIXER_COLUMNS, "for the mixer") if args.mixer else (COLUMNS[device], f"on the {device} device")
    columns = args.columns or [name for name in known if name not in ON_REQUEST]
    check_columns(columns, known, place)
    if args.host:
        find_host(args.host)  # one that was named must exist
    return Settings(
        device=device,
        columns=columns,
        shapes={text: parse_sizes(text) for text in args.shapes or DEFAULT_SHAPES},
        tokens=args.tokens or list(DEFAULT_TOKENS[device]),
        n_sample=args.samples or DEFAULT_SAMPLES[device],
        n_thread=count_threads(args),
        triton_chunks=args.triton_chunks,
        host=args.host,
    )


def run(args: argparse.Namespace) -> int:
    use_one_blas_thread()
    if args.projection:
        return _projection_bench.run(args)
    if args.types:
        raise UserError("--types needs --projection")
    if args.attention:
        return _attention_bench.run(args)
    if args.indexer:
        return _indexer_bench.run(args)
    from tqdm import tqdm

    from ggml_ssd.bench import report
    from ggml_ssd.bench.columns import Columns
    from ggml_ssd.bench.measure import measure
    from ggml_ssd.bench.mixer import measure_mixers

    device, name = choose_device(args.device)
    settings = _settings(args, device)
    subject, measure_rows = ("mixer", measure_mixers) if args.mixer else ("scan", measure)
    if device == "cpu":
        name += f", {settings.n_thread} thread{'s' * (settings.n_thread > 1)}"
    n_row = len(settings.shapes) * len(settings.tokens)
    with tqdm(desc="starting", total=n_row, unit="row", leave=False, disable=None) as progress:
        columns = Columns(settings)
        if not columns.sources and not columns.copy_rate:
            raise nothing_to_time(columns.dropped)
        progress.set_description("timing")
        rows = []
        try:
            for row in measure_rows(settings, columns):
                rows.append(row)
                progress.update()
        except MemoryError as error:
            raise UserError(f"the inputs do not fit in memory: {error}") from None

    if args.json:
        facts = {"subject": subject, "device": name, "host": columns.host, "copy_bytes_per_s": columns.copy_rate}
        print_json(facts | {"dropped": columns.dropped, "rows": [dataclasses.asdict(row) for row in rows]})
    else:
        print_table(report.table(rows, subject, name, columns.copy_rate, columns.dropped), args.format)
    return int(any(cell.failed for row in rows for cell in row.cells.values()))
