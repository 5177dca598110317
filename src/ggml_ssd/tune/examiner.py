"""Keeps a worker running with the settings that a trial needs. A kernel that crashes or hangs takes only that down."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from ggml_ssd.bench.team import Team, start_members
from ggml_ssd.check.launcher import KEPT_SETTINGS
from ggml_ssd.check.trials import Trial
from ggml_ssd.errors import UserError
from ggml_ssd.tune.worker import Outcome, Point, Setup

_NAME = "the rule"


class Examiner(ExitStack):
    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__()
        self._setup, self._trials = setup, trials
        self._worker: tuple[bool, Team] | None = None

    def _team_for(self, trial: Trial) -> Team:
        """Starting CUDA takes seconds, so trials share a process. It has neither the shell's settings nor a record."""
        has_few_tokens = trial.rank.has_few_tokens
        if not self._worker or self._worker[0] != has_few_tokens:
            self._stop()
            settings = {name: "" for name in os.environ if name.startswith("GGML_SSD") and name not in KEPT_SETTINGS}
            settings |= {"GGML_SSD_LOG": "quiet", "XDG_CACHE_HOME": os.devnull}
            for each in self._trials:
                settings |= each.settings if each.rank.has_few_tokens == has_few_tokens else {}
            team = self.enter_context(start_members(str(__package__), self._setup, {_NAME: settings}))
            self._worker = has_few_tokens, team
        return self._worker[1]

    def _stop(self) -> None:
        self._worker = None
        self.close()

    def measure(self, point: Point) -> Outcome:
        team, has_stock_run = self._team_for(point.trial), False
        try:
            if obstacle := team.ask(point)[_NAME]:
                return Outcome(note=obstacle)
            has_stock_run = True
            outcome: Outcome = team.ask(None)[_NAME]
        except UserError as error:
            self._stop()
            return Outcome(note=str(error), is_wrong=has_stock_run)
        if outcome.is_wrong:  # it may have written anywhere
            self._stop()
        return outcome
