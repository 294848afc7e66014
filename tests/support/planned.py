"""What the planner expects of a step, beside what the runner does."""

from tests.support import inside


def foreseen_and_replayed(llm, prompts, params):
    """For each step, the requests and rows of the target's graph, or None if it has none."""
    inside.drain(llm)
    planner, runner = inside.scheduler(llm).planner, inside.runner(llm)
    graphs, foreseen, replayed = runner.cudagraph_manager, [], []

    def plan(*args, original=planner.plan):
        planned = original(*args)
        requests, rows, eager = planner._in_flight[-1].work.shape[0]
        foreseen.append(None if eager else (requests, rows))
        replayed.append(None)
        return planned

    def replay(graph, original=graphs.run_fullgraph):
        replayed[-1] = graph.num_reqs, graph.num_tokens
        return original(graph)

    planner.plan, graphs.run_fullgraph = plan, replay
    try:
        inside.generate(llm, prompts, [params] * len(prompts))
    finally:
        del planner.plan, graphs.run_fullgraph
    return foreseen, replayed
