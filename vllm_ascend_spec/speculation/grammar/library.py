"""Finds the `Continuations` of a request's grammar, and keeps those of recent grammars."""

from collections import OrderedDict
from collections.abc import Hashable
from functools import cached_property

from vllm.config import VllmConfig
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputOptions as Kind
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend, XgrammarGrammar, xgr

from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.grammar.automaton import Budget, OverBudget
from vllm_ascend_spec.speculation.grammar.continuations import Continuations
from vllm_ascend_spec.speculation.grammar.ebnf import CannotFollow
from vllm_ascend_spec.speculation.grammar.vocabulary import Vocabulary

MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_WORK = 500_000  # For one grammar. The grammars that no request uses keep twice that in all.
_MOST_KEPT = 256


class Library:
    def __init__(
        self, vllm_config: VllmConfig, manager: StructuredOutputManager, budget: Budget
    ) -> None:
        self._budget = budget
        self._config = vllm_config
        self._manager = manager
        self._kept: OrderedDict[Hashable, Continuations] = OrderedDict()  # The oldest is first.

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        """Takes the tokens' bytes from xgrammar, which knows each kind of tokenizer."""
        tokenizer = self._manager.tokenizer
        backend = self._manager.backends.get("xgrammar") or XgrammarBackend(
            self._config, tokenizer, self._config.model_config.get_vocab_size()
        )
        info = backend.full_vocab_compiler.compile_grammar('root ::= ""').tokenizer_info
        return Vocabulary(tokenizer, info.decoded_vocab)

    def continuations_of(self, request: Request) -> Continuations:
        # A grammar that is known drafts sooner, which must not tell of another salt's requests.
        key = request.cache_salt, request.structured_output_request.structured_output_key
        known = self._kept.pop(key, None)
        if known is None or known.work > MAX_WORK / 2:
            if self._budget.left <= 0:
                raise OverBudget
            try:
                printed, vocabulary = self._printed(request), self._vocabulary
            except (RuntimeError, ValueError) as error:
                raise CannotFollow("xgrammar cannot read it or the tokenizer") from error
            known = Continuations(
                printed, vocabulary, spec_config(self._config).max_k, self._budget
            )
            work = sum(kept.work for kept in self._kept.values())
            while len(self._kept) >= _MOST_KEPT or work > 2 * MAX_WORK:
                work -= self._kept.popitem(last=False)[1].work
        self._kept[key] = known
        return known

    def _printed(self, request: Request) -> str:
        """Returns the grammar in xgrammar's EBNF.

        A compiled grammar has a rule for each count of a repetition, which would make each place in
        a string of limited length a new state. So a schema is converted anew.
        """
        structured = request.structured_output_request
        kind, text = structured.structured_output_key
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise CannotFollow(f"it is longer than {MAX_GRAMMAR_CHARACTERS} characters")
        if kind in (Kind.JSON, Kind.JSON_OBJECT):
            is_compact = self._config.structured_outputs_config.disable_any_whitespace
            grammar = xgr.Grammar.from_json_schema(
                text or '{"type": "object"}',
                any_whitespace=not is_compact,
                separators=(",", ":") if is_compact else None,
            )
            return str(grammar)
        if isinstance(structured.grammar, XgrammarGrammar):
            return str(structured.grammar.ctx.grammar)
        raise CannotFollow("only a JSON schema is followed under another back end than xgrammar")
