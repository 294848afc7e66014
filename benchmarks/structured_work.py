"""The benchmarks' requests with a grammar: replies to a JSON schema, and forced tool calls.

Half of the schemas are also in their prompts, as some clients put them there and vLLM does not.
Tools are always in the prompt. The rules for drafting were chosen on the even-numbered requests of
`SCHEMAS` and `TOOL_CALLS`, so the timed requests are the others, and those of
`more_structured_work`.
"""

import json
from typing import Any, NamedTuple

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.structural_tag_registry import get_model_structural_tag

from tests.support.prompts import chat

Schema = dict[str, Any]


class Structured(NamedTuple):
    prompt: str
    constraint: dict[str, Any]  # The arguments of `StructuredOutputsParams`.

    def params(self) -> dict[str, Any]:
        """Returns arguments of `SamplingParams`. The reply must be left to end by itself."""
        return {"structured_outputs": StructuredOutputsParams(**self.constraint)}


TEXT, INTEGER, NUMBER, FLAG = ({"type": t} for t in ("string", "integer", "number", "boolean"))


def record(*optional: str, **properties: Schema) -> Schema:
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required}


def several(items: Schema, most: int = 4) -> Schema:
    return {"type": "array", "items": items, "maxItems": most}


def one_of(*values: str) -> Schema:
    return {"type": "string", "enum": list(values)}


def reply(ask: str, schema: Schema, *, shown: bool) -> Structured:
    form = f"Reply in JSON with this schema: {json.dumps(schema)}" if shown else "Reply in JSON."
    return Structured(chat(f"{ask}\n\n{form}"), {"json": schema})


_ADDRESS = record(street=TEXT, city=TEXT, postal_code=TEXT)
_IN_ADDRESS = {"$ref": "#/$defs/Address"}

SCHEMAS = [
    reply(
        "Extract the person. Maria Keller, 34, is a nurse in Hamburg. Write to maria@example.org.",
        record("email", full_name=TEXT, age=INTEGER, occupation=TEXT, city=TEXT, email=TEXT),
        shown=False,
    ),
    reply(
        "Extract the book. Mary Shelley's Frankenstein, a gothic novel, came out in 1818.",
        record(
            title=TEXT, author=record(first_name=TEXT, last_name=TEXT), year=INTEGER, genre=TEXT
        ),
        shown=False,
    ),
    reply(
        "Triage this ticket: I was charged twice for March and need the money back today.",
        record(
            category=one_of("billing", "technical_issue", "account_access", "other"),
            priority=one_of("low", "medium", "high"),
            needs_human_review=FLAG,
            summary=TEXT,
        ),
        shown=True,
    ),
    reply(
        "Judge this review: The battery lasts for days, but the screen scratches easily.",
        record(
            overall_sentiment=one_of("positive", "negative", "mixed"),
            aspects=several(record(feature=TEXT, sentiment=one_of("positive", "negative"))),
            would_recommend=FLAG,
        ),
        shown=True,
    ),
    reply(
        "Extract the order. Order 5521 for Tom Reed: 2 lamps at 30 each and 1 desk at 120, in EUR.",
        record(
            order_id=INTEGER,
            customer_name=TEXT,
            line_items=several(record(product=TEXT, quantity=INTEGER, unit_price=NUMBER)),
            currency=one_of("USD", "EUR", "GBP"),
        ),
        shown=False,
    ),
    reply(
        "Extract the flight. LH 438 leaves Frankfurt at 10:05 and lands in Dallas at 14:20.",
        record(
            "gate",
            flight_number=TEXT,
            departure=record(airport=TEXT, local_time=TEXT),
            arrival=record(airport=TEXT, local_time=TEXT),
            gate=TEXT,
        ),
        shown=False,
    ),
    reply(
        "Extract the shipment. It goes by express from 4 Mill Lane, Leeds LS1 to 9 High Street, "
        "York YO1.",
        record(sender=_IN_ADDRESS, recipient=_IN_ADDRESS, service=one_of("standard", "express"))
        | {"$defs": {"Address": _ADDRESS}},
        shown=True,
    ),
    reply(
        "Extract the company. Norda Ltd has 250 staff and its office at 12 Quay Road, Cork T12. "
        "It is not listed.",
        record(
            company_name=TEXT,
            employee_count=INTEGER,
            headquarters=_IN_ADDRESS,
            stock_symbol={"anyOf": [TEXT, {"type": "null"}]},
        )
        | {"$defs": {"Address": _ADDRESS}},
        shown=True,
    ),
    reply(
        "List the named entities: Ada Lovelace met Charles Babbage in London.",
        record(entities=several(record(text=TEXT, entity_type=one_of("person", "place", "other")))),
        shown=False,
    ),
    reply(
        "Give a short recipe for pancakes.",
        record(
            recipe_name=TEXT,
            servings=INTEGER,
            ingredients=several(record(name=TEXT, amount=TEXT), most=3),
            is_vegetarian=FLAG,
        ),
        shown=False,
    ),
    reply(
        "Extract the meeting. Budget review on 2025-03-14 in room B with Ann and Raj, for an hour.",
        record(
            "location",
            "duration_minutes",
            title=TEXT,
            date={"type": "string", "format": "date"},
            location=TEXT,
            attendees=several(TEXT),
            duration_minutes=INTEGER,
        ),
        shown=True,
    ),
    reply(
        "Parse this log line: ERROR payments-api timeout after 30 seconds, status 504, will retry.",
        record(
            "status_code",
            level=one_of("DEBUG", "INFO", "WARNING", "ERROR"),
            service_name=TEXT,
            message=TEXT,
            status_code=INTEGER,
            is_retryable=FLAG,
        ),
        shown=True,
    ),
]

_TOOLS = {
    "get_weather": record("unit", location=TEXT, unit=one_of("celsius", "fahrenheit")),
    "search_flights": record(
        "cabin_class",
        origin=TEXT,
        destination=TEXT,
        passengers=INTEGER,
        cabin_class=one_of("economy", "business"),
    ),
    "read_file": record("start_line", "end_line", path=TEXT, start_line=INTEGER, end_line=INTEGER),
    "send_email": record(recipients=several(TEXT), subject=TEXT, body=TEXT),
    "convert_currency": record(amount=NUMBER, from_currency=TEXT, to_currency=TEXT),
    "create_ticket": record(
        "labels", title=TEXT, priority=one_of("low", "normal", "urgent"), labels=several(TEXT)
    ),
    "query_orders": record(
        filters=record(customer=TEXT, status=one_of("open", "shipped", "cancelled")), limit=INTEGER
    ),
    "set_thermostat": record(room=TEXT, target_temperature=NUMBER, mode=one_of("heat", "cool")),
}


def call(ask: str, *names: str) -> Structured:
    """Names the tool if there is one, and otherwise requires a call of any of them. The grammar is
    the one that `--tool-call-parser hermes` makes."""
    functions = [{"name": name, "parameters": _TOOLS[name]} for name in names]
    named = {"type": "function", "function": {"name": names[0]}}
    request = ChatCompletionRequest(
        messages=[],
        tools=[{"type": "function", "function": f | {"strict": True}} for f in functions],
        tool_choice=named if len(names) == 1 else "required",
    )
    tag = get_model_structural_tag("hermes", request.tools, request.tool_choice, reasoning=False)
    prompt = chat(f"You can call these tools: {json.dumps(functions)}\n\n{ask}")
    return Structured(prompt, {"structural_tag": json.dumps(tag.model_dump())})


TOOL_CALLS = [
    call("How warm is it in Lisbon, in celsius?", "get_weather"),
    call("Find business flights from Oslo to Rome for 2 people.", "search_flights"),
    call("Show lines 10 to 40 of src/main.py.", "get_weather", "read_file", "send_email"),
    call("What are 250 USD in JPY?", "search_flights", "convert_currency", "get_weather"),
    call("Tell kim@example.org that the meeting has moved to Friday.", "send_email"),
    call("File an urgent bug: the login page is blank.", "create_ticket"),
    call("List 5 shipped orders of Acme.", "query_orders", "create_ticket", "read_file"),
    call("Heat the kitchen to 21 degrees.", "get_weather", "set_thermostat", "send_email"),
]
