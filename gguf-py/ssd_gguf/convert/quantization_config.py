"""What a checkpoint says of its quantization. The tensors decide each one's format; this names the other formats."""

from dataclasses import dataclass, field

from ..errors import ModelError
from .config import Config
from .source import Source

_METHODS = ("modelopt", "modelopt_fp4", "modelopt_mixed", "compressed-tensors", "fp8")
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_PB_REAL", "NVFP4", "W4A16_NVFP4")
_REMEDY = "only FP8 and NVFP4 can be converted, so use such a checkpoint, or the unquantized one"


@dataclass
class Quantization:
    blocks: list[tuple[int, int]] = field(default_factory=list)  # the rows and columns that may share an FP8 scale
    refusal: ModelError | None = None  # only if a tensor is quantized: a merged QLoRA keeps its entry in the config


def read_quantization(source: Source, config: Config) -> Quantization:
    parts = [config.section(key) for key in ("quantization_config", "compression_config") if key in config]
    if path := source.find("hf_quant_config.json"):
        parts.append(Config.read(path))
    quantization = Quantization()
    for part in (each.section("quantization").over(each) for each in parts):
        if part.raw("transform_config"):
            raise part.error("llama.cpp cannot apply the rotations of transform_config; use the unquantized checkpoint")
        try:
            quantization.blocks += _read_blocks(part)
        except ModelError as error:
            quantization.refusal = error
    return quantization


def _read_blocks(part: Config) -> list[tuple[int, int]]:
    _check_method(part)
    blocks = _block(part, "weight_block_size")
    groups = part.section("config_groups")
    for group in (groups.section(name) for name in groups.keys_set() if isinstance(groups.raw(name), dict)):
        _check_group(group.section("weights"))
        blocks += _block(group.section("weights"), "block_structure")
    return blocks


def _check_method(part: Config) -> None:
    is_modelopt = "quant_algo" in part or "producer" in part
    method = part.text("quant_method", default="modelopt" if is_modelopt else "an unnamed method")
    if method.lower() not in _METHODS:
        raise part.error(f"this checkpoint is quantized by {method}; {_REMEDY}")
    layers = part.section("quantized_layers")
    for each in (part, *map(layers.section, layers.keys_set())):
        algorithm = each.text("quant_algo", default="FP8")
        if algorithm.upper() not in (*_ALGORITHMS, "MIXED_PRECISION"):
            raise each.error(f"this checkpoint is quantized as {algorithm}; {_REMEDY}")


def _check_group(weights: Config) -> None:
    kind = f"{weights.text('type', default='float')}{weights.size('num_bits', default=8)}"
    if kind == "float4" and (size := weights.size("group_size", default=16)) != 16:
        kind += f" in groups of {size}"
    if kind not in ("float8", "float4"):
        raise weights.error(f"this checkpoint is quantized as {kind}; {_REMEDY}")


def _block(config: Config, key: str) -> list[tuple[int, int]]:
    if key not in config:
        return []
    n_row, n_column = (max(1, int(size)) for size in config.numbers(key, default=[1, 1]))
    return [(n_row, n_column)]
