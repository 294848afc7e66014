"""For --worker-extension-cls: lets a test look into each data-parallel rank of a server.

Only rank 0 answers a call, so the steps go to files. Arguments arrive as JSON texts.
"""

import gc
import json
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from tests.support.step_log import log_steps
from vllm_ascend_spec import upstream


def _scheduler():
    """Needs the executor "uni", under which a rank's worker is in its scheduler's process."""
    from vllm.v1.core.sched.interface import SchedulerInterface

    return next(each for each in gc.get_objects() if SchedulerInterface in type(each).__mro__)


class Extension:
    def init_worker_extension(self):
        def log_afterwards(warm_up, *args, **kwargs):
            gc.freeze = gc.collect  # `get_objects` would not list what vLLM has frozen.
            result = warm_up(*args, **kwargs)
            self.logged_steps = log_steps(self.model_runner)
            return result

        upstream.decorate(self, "compile_or_warm_up_model", log_afterwards)

    def write_steps(self, folder):
        file = Path(folder, str(self.model_runner.dp_rank))
        file.write_text(json.dumps([asdict(step) for step in self.logged_steps]))

    def dictate(self, lengths_by_rank):
        _scheduler().planner.tuner.dictate(json.loads(lengths_by_rank)[self.model_runner.dp_rank])

    def hold_back(self, rank, steps):
        """Has that rank's oldest request sit out so many of its scheduler's steps."""
        if self.model_runner.dp_rank == int(rank):
            scheduler = _scheduler()
            scheduler.running[0].next_decode_eligible_step = scheduler.current_step + 1 + int(steps)

    def tuner_decisions(self):
        tuner = _scheduler().planner.tuner
        return {"decisions": tuner.decisions, "knows_costs": bool(tuner.costs.fits)}

    def ignore_other_ranks(self):
        """From now on, each rank takes its own vote for everyone's."""

        @contextmanager
        def alone(values, receive):
            receive([list(values)] * self.model_runner.dp_size)
            yield

        upstream.added_to_dp_exchange = alone


class WithMC2(Extension):
    def init_worker_extension(self):
        from tests.support import mc2

        mc2.install()
        Extension.init_worker_extension(self)
