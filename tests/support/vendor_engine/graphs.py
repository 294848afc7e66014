"""ACL graphs as vllm-ascend uses them, on the recorder of our own emulator.

Our back end updates a graph's attention calls and then replays it. vllm-ascend replays first: each
call in the graph waits for an external event, which the update records from another stream. All
work here is synchronous, so a replay pauses at such an event and goes on when it is recorded.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial, wraps

import torch

from vllm_ascend_spec.ascend.runtime.emulator import audit, streams
from vllm_ascend_spec.ascend.runtime.emulator import graph as emulated
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError

launches = Counter()  # of this process, by operator or kernel; "replay" counts graphs
_updating = []  # the tasks that the open update has yet to issue again


def is_capturing():
    return bool(emulated._capturing)


def _recorder():
    """Returns the recorder of the open capture, unless a launch's own body is running."""
    is_observed = torch._C._len_torch_dispatch_stack() > 0
    return emulated._capturing[-1] if is_capturing() and is_observed else None


def refuse_if_paused(what):
    if NPUGraph.paused:
        NPUGraph.paused = None
        raise ContractError(f"{what} follows a replay that was never updated. An NPU would hang.")


def _refuse_if_freed(recorded):
    if recorded._freed:
        raise ContractError("A replay would use freed memory. Keep a graph's inputs in place.")


class ExternalEvent:
    """Lets a graph wait for another stream. Its `wait` and `reset` are tasks of the graph."""

    def __init__(self):
        self.is_set = False

    def wait(self, stream=None):
        _recorder().graph.tasks.append(self)

    def reset(self, stream=None):
        _recorder().graph.tasks.append(partial(setattr, self, "is_set", False))

    def record(self, stream=None):
        self.is_set = True
        if NPUGraph.paused:
            NPUGraph.paused.resume()


class NPUGraph:
    paused = None  # the graph whose replay waits for an event

    def __init__(self):
        self._recorded = emulated.NPUGraph()  # A subclass has `tasks` of its own.
        self._capture = ExitStack()
        self._next_task = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._capture.enter_context(emulated.graph(self._recorded, pool))
        # vllm-ascend calls plain operators that our own back end avoids for their cost.
        _recorder()._checks_rules = False

    def capture_end(self):
        self._capture.close()

    def reset(self):
        self._recorded = emulated.NPUGraph()

    def replay(self):
        refuse_if_paused("A replay")
        _refuse_if_freed(self._recorded)
        launches["replay"] += 1
        self._work = streams.MAIN_STREAM.add_work()
        self._next_task = 0
        self.resume()

    def resume(self):
        tasks, NPUGraph.paused = self._recorded.tasks, None
        with audit.unobserved(), torch.inference_mode():
            while self._next_task < len(tasks):
                task = tasks[self._next_task]
                if not isinstance(task, ExternalEvent):
                    task()
                elif not task.is_set:
                    NPUGraph.paused = self
                    return
                self._next_task += 1
        self._recorded.last_work = self._work


@contextmanager
def graph(npu_graph, pool=None, stream=None, capture_error_mode="global"):
    npu_graph.capture_begin(pool=pool, capture_error_mode=capture_error_mode)
    try:
        yield
    finally:
        npu_graph.capture_end()


def graph_task_update_begin(stream, handle):
    if not stream.is_ordered_after(handle.graph().last_work):
        raise ContractError("An update would race the last replay. Make its stream wait first.")
    _updating[:] = [handle.graph(), *handle.tasks]


def graph_task_update_end(stream):
    _, *left_out = _updating
    _updating.clear()
    if left_out:
        raise ContractError("An update must issue all of its group's operators.")


def _as_a_task_holds(args, kwargs):
    """A launch copies what is on the host, and keeps only the address of what is on the device.

    Each task watches its own memory, since an update may replace an argument that has been freed.
    """
    memory = emulated.NPUGraph()
    # torch's pytree would keep the tensors alive in a cycle, and so hide that they were freed.
    hold = partial(audit.map_tensors, memory.address_of)
    return (memory, *hold(args)), {name: hold(value) for name, value in kwargs.items()}


def _update(formula, args, kwargs):
    task = _updating.pop(1) if _updating[1:] else None
    if task is None or task.run.args[0] is not formula:
        raise ContractError("An update must issue its group's operators, in their order.")
    task.args, task.kwargs = _as_a_task_holds(args, kwargs)


def _new_results(formula, places, memory, /, *args, **kwargs):
    _refuse_if_freed(memory)
    results = audit.tensors_in(formula(*args, **kwargs))
    return [results[place] for place in places]


def _record(recorder, formula, args, kwargs):
    given = {t.untyped_storage().data_ptr() for t in audit.tensors_in((*args, *kwargs.values()))}
    pooled = []

    def into_pool(tensor):
        if tensor.untyped_storage().data_ptr() in given:
            return tensor
        pooled.append(recorder._pool.allocate_copy(tensor.clone()))
        return pooled[-1]

    result = audit.map_tensors(into_pool, formula(*args, **kwargs))
    places = [i for i, t in enumerate(audit.tensors_in(result)) if any(t is p for p in pooled)]
    held = *_as_a_task_holds(args, kwargs), [recorder.graph.address_of(t) for t in pooled]
    recorder.graph.tasks.append(emulated.Task(partial(_new_results, formula, places), *held))
    return result


def launch(name, formula, args, kwargs):
    """Runs `formula` as one launch: a capture records it whole, and an update only changes it."""
    launches[name] += 1
    if _updating:
        return _update(formula, args, kwargs)
    refuse_if_paused(name)
    if not (recorder := _recorder()):
        return formula(*args, **kwargs)
    with audit.unobserved():
        return _record(recorder, formula, args, kwargs)


def operator(name, formula):
    """Returns the vendor's operator of this formula, with its `out` form if it has one."""

    @wraps(formula, updated=())
    def call(*args, **kwargs):
        return launch(name, formula, args, kwargs)

    if hasattr(formula, "out"):
        call.out = operator(f"{name}.out", formula.out)
    return call
