"""Carries a predicted output from a request to the engine, and its counts back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.metrics.stats import RequestSpecDecodeMetrics


@functools.cache
def after_processing_inputs(edit: Callable[["InputProcessor", "SamplingParams"], None]) -> None:
    """Calls `edit(input_processor, sampling_params)` for each request that vLLM has processed.

    No hook has both the tokenizer and vLLM's own copy of a request's sampling parameters.
    """
    from vllm.v1.engine.input_processor import InputProcessor

    original = InputProcessor.process_inputs

    @functools.wraps(original)
    def process_inputs(self: InputProcessor, *args: Any, **kwargs: Any) -> "EngineCoreRequest":
        request = original(self, *args, **kwargs)
        edit(self, request.sampling_params)
        return request

    InputProcessor.process_inputs = process_inputs


def with_prediction_counts(
    metrics: "RequestSpecDecodeMetrics", counts: Sequence[int]
) -> "RequestSpecDecodeMetrics":
    """Returns a copy of a request's metrics with `counts` appended to the histogram.

    An engine's output has no field for a plugin.
    """
    return replace(metrics, histogram=[*metrics.histogram, *counts])


@functools.cache
def receive_prediction_counts(
    finish: Callable[["RequestSpecDecodeMetrics", list[int], int], "RequestSpecDecodeMetrics"],
) -> None:
    """Takes the counts of `with_prediction_counts` off the histogram again, in the front end.

    `finish(metrics, counts, dropped)` returns a finished reply's metrics. `dropped` is how many of
    its last step's tokens came after a stop string.

    No hook is told that a stop string has cut a step's tokens short.
    """
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState

    trim = OutputProcessor._trim_surplus_tokens
    complete = RequestState._new_completion_output

    def finished(metrics: Any, dropped: int) -> Any:
        if not (counts := metrics and metrics.histogram[metrics.num_spec_tokens + 1 :]):
            return metrics
        without_counts = replace(metrics, histogram=metrics.histogram[: -len(counts)])
        return finish(without_counts, counts, dropped)

    @functools.wraps(trim)
    def _trim_surplus_tokens(
        req_state: RequestState, output: "EngineCoreOutput", num_prev_tokens: int
    ) -> None:
        delivered = len(output.new_token_ids)
        trim(req_state, output, num_prev_tokens)
        dropped = delivered - len(output.new_token_ids)
        req_state.spec_decode_metrics = finished(req_state.spec_decode_metrics, dropped)

    @functools.wraps(complete)
    def _new_completion_output(self: RequestState, *args: Any, **kwargs: Any) -> "CompletionOutput":
        output = complete(self, *args, **kwargs)
        output.spec_decode_metrics = finished(output.spec_decode_metrics, 0)
        return output

    OutputProcessor._trim_surplus_tokens = staticmethod(_trim_surplus_tokens)
    RequestState._new_completion_output = _new_completion_output
