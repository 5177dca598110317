"""Brings a saved sweep of version 1, which has one prompt, depth and -ncmoe, to version 2."""

from contextlib import suppress
from typing import Any

from ggml_ssd.errors import UserError
from ggml_ssd.sweep.plan import read_list, short_name


def from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    """`data` has passed `check_document`."""
    plan = data["plan"]
    depth, flags = _lift("-d", plan["other_flags"])
    n_cpu_moe, flags = _lift("-ncmoe", flags)
    lists = {"prompts": [plan["n_prompt"]], "depths": [depth], "cpu_moe_layers": [n_cpu_moe], "other_flags": flags}

    def placed(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        context = {"depth": depth, "n_cpu_moe": n_cpu_moe}
        return [row | context | {"n_prompt": plan["n_prompt"] if row["ubatch"] else 0} for row in rows]

    rows = {"rows": placed(data["rows"]), "parallel_rows": placed(data.get("parallel_rows", []))}
    return data | rows | {"plan": plan | lists}


def _lift(flag: str, words: list[str]) -> tuple[int, list[str]]:
    """The flag's value, and the other words. A flag that has not one plain value stays among them."""
    for index, word in enumerate(words[:-1]):
        if short_name(word) == flag:
            with suppress(UserError, ValueError):
                (value,) = read_list(flag, [words[index + 1].removesuffix(",")], least=0)
                return value, words[:index] + words[index + 2 :]
    return 0, words
