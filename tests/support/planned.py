"""What the planner expects of a step, beside what the runner does."""

from tests.support import inside


def foreseen_and_replayed(llm, prompts, params):
    """For each step, the requests and rows of the target's graph, or None if it has none."""
    inside.drain(llm)
    stopwatch, runner = inside.scheduler(llm).planner.stopwatch, inside.runner(llm)
    graphs, foreseen, replayed = runner.cudagraph_manager, [], []

    def start(work, *args, original=stopwatch.start):
        requests, rows, eager = work.shape[0]
        foreseen.append(None if eager else (requests, rows))
        replayed.append(None)
        original(work, *args)

    def replay(graph, original=graphs.run_fullgraph):
        replayed[-1] = graph.num_reqs, graph.num_tokens
        return original(graph)

    stopwatch.start, graphs.run_fullgraph = start, replay
    try:
        inside.generate(llm, prompts, [params] * len(prompts))
    finally:
        del stopwatch.start, graphs.run_fullgraph
    return foreseen, replayed
