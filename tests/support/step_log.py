"""Notes what each step of a platform's runner ran, and changes nothing."""

from dataclasses import dataclass

from vllm_ascend_spec import upstream


@dataclass
class LoggedStep:
    rows: list  # of each request
    is_dummy: bool
    prefills: bool  # A request that has only its last token left to compute does not count.
    newcomers: int
    in_a_graph: bool = False
    eager_draft_steps: int = 0

    @property
    def is_all_in_graphs(self):
        return self.in_a_graph and not self.eager_draft_steps


def log_steps(runner):
    """Returns a list that grows by each step from now on."""
    steps = []

    def gather(original, output, dummy_run):
        state, uniform = original(output, dummy_run)
        prefills = not dummy_run and not state.decode_graph_eligible
        rows = list(output.num_scheduled_tokens.values())
        steps.append(LoggedStep(rows, dummy_run, prefills, len(output.scheduled_new_reqs)))
        return state, uniform

    def replay(original, graph):
        steps[-1].in_a_graph = True
        return original(graph)

    def draft(original, *args, **kwargs):
        steps[-1].eager_draft_steps += 1
        return original(*args, **kwargs)

    upstream.decorate(runner, "gather_batch_req_state", gather)
    upstream.decorate(runner.cudagraph_manager, "run_fullgraph", replay)
    if hasattr(runner.speculator, "_run_model"):
        upstream.decorate(runner.speculator, "_run_model", draft)
    return steps
