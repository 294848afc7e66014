"""What is drafted from a grammar, with SmolLM2's tokenizer, xgrammar's masks and no model."""

import json
import random
from functools import cache

import numpy as np
import pytest
import xgrammar as xgr
from xgrammar.builtin_structural_tag import get_model_structural_tag

from benchmarks.structured_work import (
    FLAG,
    INTEGER,
    SCHEMAS,
    TEXT,
    TOOL_CALLS,
    one_of,
    record,
    several,
)
from tests.support import references
from vllm_ascend_spec.speculation.grammar.automaton import Automaton, Budget, OverBudget
from vllm_ascend_spec.speculation.grammar.continuations import Continuations
from vllm_ascend_spec.speculation.grammar.ebnf import CannotFollow, Rules
from vllm_ascend_spec.speculation.grammar.table import ANY_TOKEN, DRAFT, TOKEN
from vllm_ascend_spec.speculation.grammar.vocabulary import Vocabulary

pytestmark = pytest.mark.slow
K = 95  # So long that no key is cut in two by the token that the target adds to a whole draft.
ORDER = record(
    "note",
    customer=record(full_name=TEXT, is_member=FLAG),
    note=TEXT,
    line_items=several({"$ref": "#/$defs/Item"}),
    total_amount=INTEGER,
) | {"$defs": {"Item": record(product_name=TEXT, colour=one_of("red", "green"))}}
AN_ORDER = {
    "customer": {"full_name": "Ann Lee", "is_member": True},
    "line_items": [{"product_name": name, "colour": "green"} for name in ("Lamp.", 'A "desk"')],
    "total_amount": 150,
}
STYLES = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}]
WEATHER = record("unit", city_name=TEXT, number_of_days=INTEGER, unit=one_of("celsius", "kelvin"))
CALLS = {
    "qwen_3": '<tool_call>\n{"name": "get_weather", "arguments": {"city_name": "Oslo", '
    '"number_of_days": 3}}\n</tool_call>',
    "qwen_3_coder": "<tool_call>\n<function=get_weather>\n<parameter=city_name>\nOslo\n</parameter>"
    "\n<parameter=number_of_days>\n3\n</parameter>\n</function>\n</tool_call>",
    "glm_4_7": "<tool_call>get_weather<arg_key>city_name</arg_key><arg_value>Oslo</arg_value>"
    "<arg_key>number_of_days</arg_key><arg_value>3</arg_value></tool_call>",
    "deepseek_v3_2": (
        '\n\n<|function_calls>\n<|invoke name="get_weather">\n<|parameter name="city_name" '
        'string="true">Oslo</|parameter>\n<|parameter name="number_of_days" string="false">3'
        "</|parameter>\n</|invoke>\n</|function_calls>"
    ).replace("|", "\uff5cDSML\uff5c"),
}


@cache
def tools():
    info = xgr.TokenizerInfo.from_huggingface(references.tokenizer())
    return Vocabulary(references.tokenizer(), info.decoded_vocab), xgr.GrammarCompiler(
        info, max_threads=1
    )


def bitmask_of(matcher):
    bitmask = xgr.allocate_token_bitmask(1, len(tools()[0].texts))
    matcher.fill_next_token_bitmask(bitmask)
    return bitmask


def decode(grammar, text):
    """Replays a reply. Returns its tokens a step, and its text with a dot for each token that was
    not drafted."""
    vocabulary, compiler = tools()
    matcher = xgr.GrammarMatcher(compiler.compile_grammar(grammar))
    continuations = Continuations(str(grammar), vocabulary, K, Budget())
    place, draft, drafted, steps = continuations.start, [], b"", 0
    tokens = references.tokenizer().encode(text)
    for token in tokens:
        if draft[:1] == [token]:
            drafted, draft = drafted + vocabulary.texts[token], draft[1:]
        else:
            drafted, steps = drafted + b".", steps + 1
            continuations.add_rows(place, bitmask_of(matcher)[0].numpy())
            rows = continuations.known_rows[place].tolist()
            draft = next((row[DRAFT:] for row in rows if row[TOKEN] in (token, ANY_TOKEN)), [])
        assert matcher.accept_token(token)
        place = continuations.after(place, token)
    return len(tokens) / steps, drafted.decode(errors="replace")


@pytest.mark.parametrize("style", STYLES, ids=str)
def test_keys_are_drafted_in_the_replys_own_layout(style):
    tokens_a_step, drafted = decode(
        xgr.Grammar.from_json_schema(ORDER), json.dumps(AN_ORDER, **style)
    )
    assert drafted.count("product_name") == drafted.count("colour") == 2
    assert "is_member" in drafted and "_amount" in drafted
    assert "Ann" not in drafted and tokens_a_step > 2


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize("model", CALLS)
def test_a_tools_name_and_parameters_are_drafted_in_each_models_format(model, choice):
    function = {"name": "get_weather", "parameters": WEATHER}
    tag = get_model_structural_tag(
        model, [{"type": "function", "function": function}], choice, reasoning=False
    )
    grammar = tools()[1].compile_structural_tag(tag).grammar
    tokens_a_step, drafted = decode(grammar, "Let me look" * (choice == "auto") + CALLS[model])
    assert "_weather" in drafted and "city_name" in drafted and "_of_days" in drafted
    assert tokens_a_step > 2


@pytest.mark.parametrize(
    ("grammar", "text", "wanted"),
    [
        (r'root ::= "very good indeed" | "rather poor"', "very good indeed", ". good indeed"),
        (r'root ::= "Order " [0-9]{2} " has shipped"', "Order 42 has shipped", ". .. has shipped"),
        (r'root ::= "(" ("x" | root) " closes)"', "(x closes)", " closes)"),
        (
            'root ::= "Name: " [^\\n]* "\\n\u57ce\u5e02 \\"\\\\"',
            'Name: \xe9\n\u57ce\u5e02 "\\',
            '"\\',
        ),
    ],
)
def test_choices_and_patterns_are_drafted(grammar, text, wanted):
    assert decode(xgr.Grammar.from_ebnf(grammar), text)[1].endswith(wanted)


def test_a_recursive_schema_is_followed_to_any_depth():
    schema = record("child_node", node_label=TEXT, child_node={"$ref": "#"})
    tree = {"node_label": "a"}
    for _ in range(20):
        tree = {"node_label": "a", "child_node": tree}
    drafted = decode(xgr.Grammar.from_json_schema(schema), json.dumps(tree))[1]
    assert drafted.count("node_label") >= 20


def every_kind_of_grammar():
    patterns = [r"(ab|c\d{2,}|[^\]\-é]+)?\.", r"[\x00-\x20\\^]{3,40}\t日本", r"\w+@\w+\.(org|net)"]
    yield from map(xgr.Grammar.from_regex, patterns)
    yield xgr.Grammar.builtin_json_grammar()
    yield xgr.Grammar.from_lark('start: "a" /[a-z]+/ ("b" | "c")*')
    odd = {"a b": {"type": "string", "format": "uuid"}, 'é"\\': {"type": "number", "minimum": -3}}
    yield xgr.Grammar.from_json_schema(record("a b", **odd) | {"additionalProperties": True})
    patterns = {key: {"type": "string", "pattern": f"^{key}$"} for key in (r"\d{2}-[A-Z]+", "a.*")}
    yield xgr.Grammar.from_json_schema(record(**patterns, last=FLAG))
    for work in SCHEMAS[::2]:
        yield xgr.Grammar.from_json_schema(work.constraint["json"])
    for work in TOOL_CALLS[::4]:
        yield xgr.Grammar.from_structural_tag(work.constraint["structural_tag"])


def test_the_automaton_follows_whatever_xgrammar_allows_and_its_drafts_are_allowed():
    vocabulary, compiler = tools()
    draw, drafted = random.Random(0), 0
    for grammar in every_kind_of_grammar():
        compiled = compiler.compile_grammar(grammar)
        for printed in (str(grammar), str(compiled.grammar)):
            matcher = xgr.GrammarMatcher(compiled)
            continuations = Continuations(printed, vocabulary, K, Budget())
            place = continuations.start
            for _ in range(60):
                draft = continuations.draft(place).tokens
                trial = matcher.fork()
                assert all(map(trial.accept_token, draft)), printed
                drafted += len(draft)
                bits = bitmask_of(matcher)[0].numpy().view(np.uint8)
                allowed = np.unpackbits(bits, bitorder="little").nonzero()[0]
                token = draft[0] if draft and draw.random() < 0.7 else int(draw.choice(allowed))
                assert matcher.accept_token(token)
                if matcher.is_terminated():
                    break
                place = continuations.after(place, token)
                assert place, printed
    assert drafted > 1000


def test_left_recursion_and_unknown_constructs_are_given_up():
    with pytest.raises(CannotFollow, match="left-recursive"):
        Automaton(Rules(str(xgr.Grammar.from_ebnf('root ::= root "a" | "b"'))), Budget())
    with pytest.raises(CannotFollow, match=r"uses Novel\(\)"):
        Automaton(Rules('root ::= ((Novel("a")))'), Budget())


def test_work_that_a_budget_cuts_short_goes_on_under_the_next():
    vocabulary, compiler = tools()
    grammar = xgr.Grammar.from_json_schema(ORDER)
    bitmask = bitmask_of(xgr.GrammarMatcher(compiler.compile_grammar(grammar)))[0].numpy()
    whole = Continuations(str(grammar), vocabulary, K, Budget())
    whole.add_rows(whole.start, bitmask)
    in_parts, spent = Continuations(str(grammar), vocabulary, K, budget := Budget()), []
    while not in_parts.known_rows and len(spent) < 100:
        budget.left = 100
        try:
            in_parts.add_rows(in_parts.start, bitmask)
        except OverBudget:
            spent.append(100 - budget.left)
    assert in_parts.known_rows[in_parts.start].tolist() == whole.known_rows[whole.start].tolist()
    assert len(spent) > 2 and max(spent) < 300


def test_a_tokenizer_that_puts_a_space_before_a_text_drafts_no_such_space():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["\u2581", "\n", "k", "e", "y", "ke", "key", "\u2581key"]
    merges = [("k", "e"), ("ke", "y"), ("\u2581", "key")]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    texts = [piece.replace("\u2581", " ").encode() for piece in pieces]
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=tokenizer), texts)
    assert [texts[token] for token in vocabulary.encode(b"key key")] == [b"key", b" key"]
    assert [texts[token] for token in vocabulary.encode(b" key")] == [b" key"]
