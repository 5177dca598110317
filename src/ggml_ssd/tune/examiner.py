"""Keeps a worker running with the settings that a trial needs. A kernel that crashes or hangs takes only that down."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from ggml_ssd.bench.remote import Remote
from ggml_ssd.check.launcher import KEPT_SETTINGS
from ggml_ssd.errors import UserError
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.trials import Trial
from ggml_ssd.tune.worker import Outcome, Point, Worker


class Examiner(ExitStack):
    def __init__(self, place: Place, trials: Sequence[Trial]) -> None:
        super().__init__()
        self._place, self._trials = place, trials
        self._worker: tuple[bool, Remote[Worker]] | None = None

    def _worker_for(self, trial: Trial) -> Remote[Worker]:
        """Starting CUDA takes seconds, so trials share a process. It has neither the shell's settings nor a record."""
        has_few_tokens = trial.rank.has_few_tokens
        if not self._worker or self._worker[0] != has_few_tokens:
            self._stop()
            settings = {name: "" for name in os.environ if name.startswith("GGML_SSD") and name not in KEPT_SETTINGS}
            settings |= {"GGML_SSD_LOG": "quiet", "XDG_CACHE_HOME": os.devnull}
            for each in self._trials:
                settings |= each.settings if each.rank.has_few_tokens == has_few_tokens else {}
            worker = self.enter_context(Remote("the rule", partial(Worker, self._place), settings))
            worker.call(Worker.start)()
            self._worker = has_few_tokens, worker
        return self._worker[1]

    def _stop(self) -> None:
        self._worker = None
        self.close()

    def measure(self, point: Point) -> Outcome:
        trial = point.trial
        worker, has_stock_run = self._worker_for(trial), False
        try:
            if obstacle := worker.call(Worker.run_stock, point.work)():
                return Outcome(note=obstacle)
            has_stock_run = True
            outcome = worker.call(Worker.run_ours, trial.rule, point.engines, trial.tolerance, point.is_long)()
        except UserError as error:
            self._stop()
            return Outcome(note=str(error), is_wrong=has_stock_run)
        if outcome.is_wrong:  # it may have written anywhere
            self._stop()
        return outcome
