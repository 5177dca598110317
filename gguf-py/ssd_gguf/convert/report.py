"""What a conversion has to say: warnings, and the ways in which the file would behave unlike the checkpoint."""

from dataclasses import dataclass, field

from ..errors import ModelError


@dataclass
class Report:
    inexact: bool = False  # whether the user accepts differences
    warnings: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)  # these go into the file, so they hold no paths
    _unaccepted: list[str] = field(default_factory=list)

    def warn(self, text: str) -> None:
        """For what leaves the file's tokens, prompts, ends and logits as the checkpoint's."""
        self.warnings.append(text)

    def differ(self, cause: str) -> None:
        """The next `settle` stops at this, unless the user has accepted differences."""
        self.tolerate(cause)
        if not self.inexact:
            self._unaccepted.append(cause)

    def tolerate(self, cause: str) -> None:
        """For a difference that published checkpoints have in any GGUF file. It is recorded, and needs no flag."""
        self.differences.append(cause)

    def settle(self) -> None:
        if self._unaccepted:
            causes = "; also, ".join(self._unaccepted)
            raise ModelError(f"{causes}. --inexact accepts the difference, and records it in the file")
