"""Recent acceptance, of one request or of all."""

from dataclasses import dataclass, field

_PRIOR_TRIALS = 2.0
_SUREST = 0.96  # every run ends, however long it has lasted


@dataclass
class _Rate:
    hits: float = 0.0
    trials: float = 0.0

    def add(self, hits: int, trials: int, memory: float) -> None:
        self.hits = self.hits * memory + hits
        self.trials = self.trials * memory + trials

    def estimate(self, prior: float) -> float:
        return (self.hits + _PRIOR_TRIALS * prior) / (self.trials + _PRIOR_TRIALS)


@dataclass
class Acceptance:
    """Two rates, because lookups are bursty: a first draft often fails, and later ones seldom."""

    memory: float  # the weight that the past keeps at each step
    first: _Rate = field(default_factory=_Rate)
    later: _Rate = field(default_factory=_Rate)

    def observe(self, offered: int, accepted: int) -> None:
        self.first.add(min(accepted, 1), 1, self.memory)
        if accepted and offered > 1:
            self.later.add(accepted - 1, min(accepted, offered - 1), self.memory)

    def rates(self, prior: tuple[float, float]) -> tuple[float, float]:
        """The chance of the first draft, and of each later one given those before it."""
        return self.first.estimate(prior[0]), min(self.later.estimate(prior[1]), _SUREST)
