"""Carries a predicted output from a request to the engine, and its counts back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any


@functools.cache
def after_processing_inputs(edit: Callable[[Any, Any], None]) -> None:
    """No hook has both the tokenizer and vLLM's own copy of a request's sampling parameters."""
    from vllm.v1.engine.input_processor import InputProcessor

    original = InputProcessor.process_inputs

    @functools.wraps(original)
    def process_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = original(self, *args, **kwargs)
        edit(self, request.sampling_params)
        return request

    InputProcessor.process_inputs = process_inputs


def with_prediction_counts(metrics: Any, counts: Sequence[int]) -> Any:
    """An engine's output has no field for a plugin, so these ride at the end of a histogram."""
    return replace(metrics, histogram=[*metrics.histogram, *counts])


@functools.cache
def receive_prediction_counts(finish: Callable[[Any, list[int], int], Any]) -> None:
    """Takes them off again. No hook is told that a stop string has cut a step's tokens short.

    `finish(metrics, counts, dropped)` gives a finished reply's metrics. `dropped` is how many of
    its last step's tokens came after a stop string.
    """
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState

    trim, complete = OutputProcessor._trim_surplus_tokens, RequestState._new_completion_output

    def finished(metrics: Any, dropped: int) -> Any:
        if not (counts := metrics and metrics.histogram[metrics.num_spec_tokens + 1 :]):
            return metrics
        own = replace(metrics, histogram=metrics.histogram[: -len(counts)])
        return finish(own, counts, dropped)

    @functools.wraps(trim)
    def _trim_surplus_tokens(req_state: Any, output: Any, num_prev_tokens: int) -> None:
        delivered = len(output.new_token_ids)
        trim(req_state, output, num_prev_tokens)
        dropped = delivered - len(output.new_token_ids)
        req_state.spec_decode_metrics = finished(req_state.spec_decode_metrics, dropped)

    @functools.wraps(complete)
    def _new_completion_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = complete(self, *args, **kwargs)
        output.spec_decode_metrics = finished(output.spec_decode_metrics, 0)
        return output

    OutputProcessor._trim_surplus_tokens = staticmethod(_trim_surplus_tokens)
    RequestState._new_completion_output = _new_completion_output
