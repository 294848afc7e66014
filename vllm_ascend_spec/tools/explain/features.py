"""Says of each feature whether a resolved configuration has it, and why."""

from dataclasses import replace

from vllm import envs
from vllm.config import VllmConfig

from vllm_ascend_spec import environment
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.catalog import (
    ADAPTIVE_LENGTH,
    CORPUS,
    DRAFT_VOCABULARY,
    GRAMMAR_DRAFTS,
    SHARE_REPLIES,
    WITH_LOOKUP,
    Method,
)
from vllm_ascend_spec.speculation.config import LengthControl, spec_config
from vllm_ascend_spec.speculation.frontend import predictions
from vllm_ascend_spec.speculation.scheduler.lengths import batch_lengths
from vllm_ascend_spec.tools.explain import Feature
from vllm_ascend_spec.tools.explain.startup import supposing


def vocabulary_problem(config: VllmConfig) -> str | None:
    """Returns why the back end would refuse any `draft_vocabulary`, or None."""
    # It is asked about a list of every token, which no other setting can outgrow.
    every_token = tuple(range(config.model_config.get_vocab_size()))
    with supposing(config, draft_vocabulary=every_token):
        return next(iter(current_backend().vocabulary_problems(config)), None)


def _on(reason: str) -> Feature:
    return Feature(on=True, available=True, reason=reason)


def _not_asked(reason: str) -> Feature:
    return Feature(on=False, available=True, reason=reason)


def _cannot(reason: str) -> Feature:
    return Feature(on=False, available=False, reason=reason)


class _Features:
    def __init__(self, config: VllmConfig) -> None:
        backend = current_backend()
        self.config = config
        self.ours = spec_config(config)
        self.capabilities = backend.capabilities(config)
        self.why_aside = None
        if self.ours.length_control is None:
            self.why_aside = f"this package stands aside: {backend.reason_to_stand_aside(config)}"
        self.why_fixed = self.why_aside or self.ours.fixed_length_reason
        self.probe = backend.pending_probe(config)

    def _after_probe(self, feature: Feature) -> Feature:
        """Marks a feature that shortens drafts, which start-up may have yet to show is safe."""
        if not self.probe or not feature.available:
            return feature
        return replace(feature, reason=f"{feature.reason}, if {self.probe}", awaits_probe=True)

    def tuned_length(self) -> Feature:
        if self.why_fixed:
            return _cannot(self.why_fixed)
        if self.ours.length_control is not LengthControl.TUNED:
            return self._after_probe(_not_asked(f'remove "{ADAPTIVE_LENGTH}": false to have it'))
        lengths = ", ".join(map(str, batch_lengths(self.config)))
        return self._after_probe(_on(f"the tuner chooses among {lengths}"))

    def per_request_cap(self) -> Feature:
        if self.why_fixed:
            return _cannot(self.why_fixed)
        return self._after_probe(_on("a request may set num_speculative_tokens in vllm_xargs"))

    def steering(self) -> Feature:
        if self.why_fixed:
            return _cannot(self.why_fixed)
        if not environment.steering():
            return self._after_probe(_not_asked("set ASCEND_SPEC_STEERING=1 to have it"))
        return self._after_probe(_on(f"PUT {environment.STEERING_ROUTE} changes the ceiling"))

    def predicted_outputs(self) -> Feature:
        if label := self.capabilities.no_predictions_reason:
            return _cannot(self.why_aside or predictions.WHY_UNUSED[label])
        return _on("a request's prediction supplies draft tokens")

    def grammar_drafts(self) -> Feature:
        if label := self.capabilities.no_predictions_reason:
            return _cannot(self.why_aside or predictions.WHY_UNUSED[label])
        if not self.ours.grammar_drafts:
            return _not_asked(f'remove "{GRAMMAR_DRAFTS}": false to have it')
        return _on("a request's schema, tool call or grammar supplies draft tokens")

    def lookup(self) -> Feature:
        if self.ours.with_lookup:
            return _on(
                "a match in earlier text that has the better record replaces the drafter's tokens"
            )
        if self.capabilities.no_lookup_reason:
            return _cannot(self.why_aside or self.capabilities.no_lookup_reason)
        return _not_asked(f'add "{WITH_LOOKUP}": true to have it')

    def longer_lookup(self) -> Feature:
        ours, lookup = self.ours, self.lookup()
        if ours.max_k > ours.method_k:
            return _on(f"up to {ours.max_k} tokens, where the drafter makes {ours.method_k}")
        if not lookup.available:
            return lookup
        if self.capabilities.no_longer_lookup_reason:
            return _cannot(self.capabilities.no_longer_lookup_reason)
        if ours.outdrafts_the_drafter:
            return _cannot(f"the drafter's {ours.method_k} tokens are all that a step can verify")
        return lookup

    def corpus(self) -> Feature:
        if corpus := self.ours.corpus:
            return _on(f"{corpus.describe()}; it drafts for every request, whatever its cache_salt")
        if label := self.capabilities.no_predictions_reason:
            return _cannot(self.why_aside or predictions.WHY_UNUSED[label])
        return _not_asked(f'name text or JSONL files in "{CORPUS}" to have it')

    def draft_vocabulary(self) -> Feature:
        if tokens := self.ours.draft_vocabulary:
            return _on(f"the drafter chooses among {len(tokens):,} tokens")
        if self.ours.record and not self.ours.record.has_weights:
            return _cannot(f"method {self.ours.method} has no output layer")
        if problem := vocabulary_problem(self.config):
            return _cannot(f"it would be refused: {problem}")
        return _not_asked(f'name a file in "{DRAFT_VOCABULARY}" to have it')

    def separation_by_salt(self) -> Feature:
        spec = self.config.speculative_config
        if self.ours.method != Method.SUFFIX and not self.ours.with_lookup:
            return _cannot("not needed, since no reply drafts for another request")
        salts_hold = not self.why_aside and self.capabilities.applies_salts
        if self.ours.share_replies:
            whose = "that have no cache_salt" if salts_hold else "whatever their cache_salt"
            reason = f"{SHARE_REPLIES} is on, so requests draft from each other's replies, {whose}"
            return Feature(on=False, available=salts_hold, reason=reason)
        if not spec.suffix_decoding_max_cached_requests:
            return _cannot("not needed, since no earlier reply is kept")
        return _on("an earlier reply drafts only for requests with its cache_salt")

    def metrics(self) -> Feature:
        return (
            _cannot(self.why_aside)
            if self.why_aside
            else _on("/metrics has the ascend_spec series")
        )


def of(config: VllmConfig) -> dict[str, Feature]:
    """Returns the features of an engine that speculates, by their names in `explain --json`."""
    engine = _Features(config)
    features = {
        "tuned_length": engine.tuned_length(),
        "per_request_cap": engine.per_request_cap(),
        "steering": engine.steering(),
        "predicted_outputs": engine.predicted_outputs(),
        "grammar_drafts": engine.grammar_drafts(),
        "lookup": engine.lookup(),
        "longer_lookup": engine.longer_lookup(),
        "corpus": engine.corpus(),
        "draft_vocabulary": engine.draft_vocabulary(),
        "separation_by_salt": engine.separation_by_salt(),
        "metrics": engine.metrics(),
    }
    if envs.VLLM_USE_RUST_FRONTEND:
        for name in ("steering", "predicted_outputs", "metrics"):
            features[name] = _cannot("vLLM's Rust front end runs no plugin")
    return features
