"""Guesses a reply's next byte, where its grammar leaves a choice.

The chances need only be roughly right. They decide where a draft ends, and the draft mixer judges
each grade of draft by its record.
"""

from vllm_ascend_spec.speculation.grammar.automaton import WHITESPACE, State
from vllm_ascend_spec.speculation.grammar.ebnf import byte_set
from vllm_ascend_spec.speculation.grammar.layout import OPENERS, Layout

DIGITS = byte_set(b"0123456789")
_NOT_WHITESPACE = ~byte_set(WHITESPACE)
_ENDINGS = b"}]/"  # These end an object, an array, and the parameters of a call in XML.

GOES_ON = 0.25  # A reply goes on where its grammar would let it end.
_NOT_EMPTY = 0.95  # An object or an array has a first item.
_ONE_MORE = 0.6  # It has another, where it could end.
_NEXT_KEY = 0.75  # No optional key is left out before the next one.
_NUMBER_ENDS = 0.45  # A number ends after a given token.
# Free text goes on into a literal that ends it, by how many bytes of that it already has.
_TEXT_ENDS = (0.25, 0.4, 0.9)


def next_byte(state: State, layout: Layout) -> tuple[int, float]:
    """Returns the likeliest byte that is not free whitespace, and its chance.

    Where nothing is likely, the byte is a typical one. It shows how the tokens before it end.
    """
    if state.is_free_text:
        return _in_free_text(state, layout)
    allowed = state.allowed & _NOT_WHITESPACE if state.is_gap else state.allowed
    firsts = dict.fromkeys(literal.text[literal.done] for literal in state.literals)
    options = [byte for byte in firsts if allowed >> byte & 1] or list(firsts)
    if allowed.bit_count() == 1:
        return allowed.bit_length() - 1, 1.0
    chance = 1.0
    if allowed & DIGITS and (allowed & ~byte_set(bytes(options))):
        options = [byte for byte in options if byte in b',}]<"' and not layout.last > 1]
        chance = _NUMBER_ENDS
    if not options:
        return (allowed & DIGITS or allowed or 1).bit_length() - 1, 0.0
    going_on = [byte for byte in options if byte not in _ENDINGS] or options
    if len(going_on) < len(options):
        chance *= _NOT_EMPTY if layout.last in OPENERS else _ONE_MORE
    if len(going_on) > 1:
        chance *= _NEXT_KEY if layout.is_at_key else 1 / len(going_on)
    return going_on[0], chance


def _in_free_text(state: State, layout: Layout) -> tuple[int, float]:
    exits = [literal for literal in state.literals if literal.text != b"\\"]
    if not exits:
        return ord("a"), 0.0
    text, done = max(exits, key=lambda literal: literal.done)
    if done == 1 and layout.is_at_key:  # The schema allows other keys beside its own.
        return text[done], _NEXT_KEY
    return text[done], _TEXT_ENDS[done] if done < len(_TEXT_ENDS) else 1.0
