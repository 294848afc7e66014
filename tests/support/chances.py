"""Sets the thresholds of the cut by confidence in an engine's workers, in place of the tuner's."""

from dataclasses import replace


def _dictate(worker, thresholds):
    speculator = worker.model_runner.speculator
    speculator.begin_step = lambda plan: type(speculator).begin_step(
        speculator, replace(plan, **thresholds)
    )


def dictate(llm, min_chance=0.0, min_chance_to_draft=0.0):
    thresholds = {"min_chance": min_chance, "min_chance_to_draft": min_chance_to_draft}
    llm.collective_rpc(_dictate, args=(thresholds,))


def forget(llm):
    """Puts the calibration back to its prior."""
    llm.collective_rpc(lambda worker: worker.model_runner.speculator.reset_state())


def _note_draft_steps(worker):
    speculator = worker.model_runner.speculator
    propose, worker.draft_steps = speculator.propose, []

    def noting(*args, **kwargs):
        drafts = propose(*args, **kwargs)
        worker.draft_steps.append(speculator.draft_steps_made)
        return drafts

    speculator.propose = noting


def note_draft_steps(llm):
    llm.collective_rpc(_note_draft_steps)


def _take_draft_steps(worker):
    noted, worker.draft_steps[:] = list(worker.draft_steps), []
    return noted


def take_draft_steps(llm):
    """For each rank, the `draft_steps_made` of each step since the last call."""
    return llm.collective_rpc(_take_draft_steps)
