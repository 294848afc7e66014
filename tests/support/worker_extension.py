"""For --worker-extension-cls: lets a test look into a server's worker."""

from collections import defaultdict

from tests.support import inside


class Extension:
    def take_step_counts(self):
        """Each step's graphs, launches and waits."""
        audited = self.model_runner.step_counts
        counts = [(s.launches["graph"], s.launches.total(), s.waits.total()) for s in audited]
        audited.clear()
        return {"steps": counts}

    def record_drafts(self):
        self.recorded = defaultdict(dict)
        inside.record_drafts(self.model_runner, self.recorded, name_of=str)

    def take_drafts(self):
        return {"drafts": [pair for each in self.recorded.values() for pair in each.items()]}
