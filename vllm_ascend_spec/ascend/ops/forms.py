"""The jobs that can be done in two ways, and the form that this process uses for each.

The vendor's source does not tell which form is faster on a chip, or whether the newer one works.
So start-up tries both, in ascend/trials/. docs/first-run.md describes each job.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vllm_ascend_spec import environment


@dataclass
class Job:
    name: str  # as in the log, in `check --json` and in ASCEND_SPEC_FORMS
    plain: str  # The form whose results the other must match.
    other: str
    # If set, the faster form wins, provided that both give the same bits. If not, the other form
    # wins whenever it works. It may then round differently, since no clock has a say.
    goes_by_clock: bool
    starts_at_other: bool = False

    def __post_init__(self) -> None:
        self.chosen = self.default

    @property
    def forms(self) -> tuple[str, str]:
        return self.plain, self.other

    @property
    def default(self) -> str:
        """The form that serves until a trial or the user says otherwise."""
        return self.other if self.starts_at_other else self.plain

    def is_at(self, form: str) -> bool:
        assert form in self.forms
        return form == self.chosen

    @contextmanager
    def at(self, form: str) -> Iterator[None]:
        before, self.chosen = self.chosen, form
        try:
            yield
        finally:
            self.chosen = before


FEW_REQUESTS = Job("few_requests", "own_rows", "padded_rows", goes_by_clock=True)
INT8_WEIGHTS = Job("int8_weights", "nd", "nz", goes_by_clock=True)
INT8_EXPERTS = Job("int8_experts", "nd", "nz", goes_by_clock=True)
EXPERT_WEIGHTS = Job("expert_weights", "view", "transposed", goes_by_clock=True)
CUTOFFS = Job("cutoffs", "bisection", "sort", goes_by_clock=True)
PREFILLS = Job("prefills", "padded", "packed", goes_by_clock=False)
EXPERT_ACTIVATION = Job("expert_activation", "separate", "fused", goes_by_clock=False)
PROMPTS = Job("recurrent_prompts", "rows", "chunks", goes_by_clock=False, starts_at_other=True)

JOBS = {job.name: job for job in list(globals().values()) if isinstance(job, Job)}


def pinned() -> dict[str, str]:
    """Returns the forms that the user has chosen, by the names of their jobs."""
    found = {}
    for entry in filter(str.strip, (environment.read(environment.FORMS) or "").lower().split(",")):
        name, _, form = map(environment.tidy, entry.partition("="))
        if name not in JOBS or form not in JOBS[name].forms:
            jobs = [JOBS[name]] if name in JOBS else JOBS.values()
            known = ", ".join(f"{job.name}={each}" for job in jobs for each in job.forms)
            raise ValueError(
                f"{environment.FORMS} has the entry {entry.strip()!r}. Separate the entries by "
                f"commas. They may be: {known}."
            )
        found[name] = form
    return found
