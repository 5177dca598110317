"""The programs that docs/api.md prints."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def examples(language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
