"""Publishes the scheduler's report beside vLLM's own Prometheus metrics."""

from functools import cache
from typing import TYPE_CHECKING, Any

from prometheus_client import REGISTRY, Counter, Gauge
from vllm.v1.metrics.loggers import StatLoggerBase

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.catalog import method_of
from vllm_ascend_spec.speculation.scheduler.report import BY_SOURCE, MICROSECONDS, SCALE, Reason

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.metrics.stats import IterationStats, SchedulerStats

PREFIX = "ascend_spec:"
_LABELS = ("model_name", "engine")
# These tables map a key of the scheduler's report to a metric's name and help text.
_COUNTERS = {
    "steps": ("decode_steps", "Decode steps, counted once for each request in them."),
    "tokens": ("decode_tokens", "Tokens that those steps delivered."),
    "unusable": ("unusable_rows", "Rows of logits with no finite maximum."),
    "unfollowed": ("unfollowed_grammars", "Requests whose grammar has stopped drafting for them."),
    "dropped": ("dropped_drafts", "Drafts dropped for a token outside the vocabulary."),
}
_TIMES = {
    "seconds": ("estimated_decode_seconds", "The time of the decode steps, from their costs."),
    "plain seconds": ("estimated_plain_seconds", "What plain decoding would have taken for them."),
}
# These two are in the order of each source's keys in BY_SOURCE.
_PER_SOURCE = (
    ("drafts", "Drafts that were judged, by where they came from."),
    ("accepted_drafts", "Those of them that were accepted."),
)
_GAUGES = {
    "draft_length": ("draft_length", "Mean number of drafts planned for a request's next step."),
    "speedup": ("estimated_speedup", "Recent decoding speed over plain decoding's, estimated."),
}


@cache
def _metric(kind: type, name: str, meaning: str, *labels: str) -> Any:
    """Returns the process's one metric of this name, which all of its engines share."""
    options = {"multiprocess_mode": "mostrecent"} if kind is Gauge else {}
    return kind(PREFIX + name, meaning, (*_LABELS, *labels), registry=REGISTRY, **options)


def publish_ceiling(vllm_config: "VllmConfig", engine_index: int, ceiling: int) -> None:
    gauge = _metric(Gauge, "ceiling", "The most drafts a step, as an operator has set it.")
    gauge.labels(vllm_config.model_config.served_model_name, str(engine_index)).set(ceiling)


def count_unused_prediction(vllm_config: "VllmConfig", reason: str) -> None:
    """Counts an ignored prediction. Its `engine` label is empty, as none has been chosen yet."""
    counter = _metric(Counter, "unused_predictions", "Predictions that were set aside.", "reason")
    counter.labels(vllm_config.model_config.served_model_name, "", reason).inc()


class SpeculationMetrics(StatLoggerBase):
    def __init__(self, vllm_config: "VllmConfig", engine_index: int = 0) -> None:
        self._labels = (vllm_config.model_config.served_model_name, str(engine_index))
        self._counters: dict[str, Any] = {}
        if (spec := vllm_config.speculative_config) is None or upstream.vllm_version_problem():
            return
        max_length = _metric(Gauge, "max_draft_length", "The ceiling at start-up.", "method")
        max_length.labels(*self._labels, method_of(spec)).set(spec.num_speculative_tokens)
        publish_ceiling(vllm_config, engine_index, spec.num_speculative_tokens)
        for key, name_and_help in (_COUNTERS | _TIMES).items():
            self._counters[key] = _metric(Counter, *name_and_help).labels(*self._labels)
        undrafted = _metric(
            Counter, "undrafted_requests", "Requests with no drafts, once a decode step.", "reason"
        )
        for reason in Reason:
            self._counters[reason] = undrafted.labels(*self._labels, reason)
        for source, keys in BY_SOURCE.items():
            for key, name_and_help in zip(keys, _PER_SOURCE, strict=True):
                counter = _metric(Counter, *name_and_help, "source")
                self._counters[key] = counter.labels(*self._labels, source.name.lower())

    def record(
        self,
        scheduler_stats: "SchedulerStats | None",
        iteration_stats: "IterationStats | None",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if scheduler_stats is None or not self._counters:
            return
        for key, value in upstream.detach_report(scheduler_stats).items():
            if key in _GAUGES:
                _metric(Gauge, *_GAUGES[key]).labels(*self._labels).set(value / SCALE)
            else:
                self._counters[key].inc(value / MICROSECONDS if key in _TIMES else value)

    def log_engine_initialized(self) -> None:
        pass
