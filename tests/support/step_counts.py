"""For --worker-extension-cls: lets a test ask a server's worker what its last steps cost."""


class Extension:
    def take_step_counts(self):
        """Each step's graphs, launches and waits."""
        audited = self.model_runner.step_counts
        counts = [(s.launches["graph"], s.launches.total(), s.waits.total()) for s in audited]
        audited.clear()
        return {"steps": counts}
