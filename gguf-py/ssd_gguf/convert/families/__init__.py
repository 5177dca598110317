"""A module for each family of models, and the choice between them."""

from ...errors import ModelError
from ..config import Config
from ..language_model import language_config
from ..quantization_config import read_quantization
from ..report import Report
from ..source import Source
from .bamba import Bamba
from .falcon_h1 import FalconH1
from .granite import Granite
from .mamba2 import Mamba2
from .nemotron_h import NemotronH
from .recipe import Recipe

# By model_type, which is also the start of the class name in `architectures`, apart from case and underscores.
_RECIPES: dict[str, type[Recipe]] = {
    "nemotron_h": NemotronH,
    "nemotron_h_puzzle": NemotronH,
    "mamba2": Mamba2,
    "granitemoehybrid": Granite,
    "falcon_h1": FalconH1,
    "bamba": Bamba,
}


def read_recipe(source: Source, report: Report) -> Recipe:
    path = source.find("config.json", "params.json")
    if source.find("adapter_config.json"):
        remedy = "merge it into its base model, or convert it with llama.cpp's convert_lora_to_gguf.py"
        if not path:
            raise ModelError(f"{source.name} holds an adapter, such as a LoRA, and no model; {remedy}")
        report.differ(f"transformers applies the adapter of adapter_config.json, which the file would lack; {remedy}")
    if not path:
        raise ModelError(f"{source.name} has no config.json or params.json")
    outer = Config.read(path)
    config = language_config(outer) or outer
    recipe = _choose(config)(config, report)
    recipe.is_wrapped = config is not outer
    recipe.quantization = read_quantization(source, config)
    return recipe


def _choose(config: Config) -> type[Recipe]:
    model_type = config.text("model_type", default="")
    classes = config.texts("architectures", default=[])
    for name, recipe in _RECIPES.items():
        if model_type == name or f"{name.replace('_', '')}forcausallm" in map(str.lower, classes):
            return recipe
    # The original releases have no model_type, and Codestral's params.json says "mamba".
    if "hidden_size" not in config and ("ssm_cfg" in config or (model_type == "mamba" and "dim" in config)):
        return Mamba2
    found = f"the architecture {model_type or classes[0]!r}" if model_type or classes else "a config with no model_type"
    raise config.error(f"cannot convert {found}; model_type should be one of {', '.join(_RECIPES)}")
