"""More requests with a grammar, none of which had a part in choosing the rules for drafting."""

from benchmarks.structured_work import (
    FLAG,
    INTEGER,
    NUMBER,
    SCHEMAS,
    TEXT,
    TOOL_CALLS,
    call,
    one_of,
    record,
    reply,
    several,
)

_RECORDS = {
    "Extract the invoice. Invoice 7731 from Blum GmbH is for 480 euros and has been paid.": record(
        invoice_number=INTEGER, supplier=TEXT, total_amount=NUMBER, is_paid=FLAG
    ),
    "Extract the film. Alien, directed by Ridley Scott in 1979, runs for 117 minutes.": record(
        title=TEXT, director=TEXT, release_year=INTEGER, runtime_minutes=INTEGER
    ),
    "Extract the booking. Ms Ito wants a double room for 3 nights, with breakfast.": record(
        guest_name=TEXT, room_type=one_of("single", "double"), nights=INTEGER, has_breakfast=FLAG
    ),
    "Extract the forecast. Tomorrow Graz will be cloudy, from 4 to 11 degrees.": record(
        city=TEXT,
        sky=one_of("sunny", "cloudy", "rainy"),
        temperature=record(low=INTEGER, high=INTEGER),
    ),
    "Extract the car. A red 2018 Skoda Fabia with 64000 km, for 8900.": record(
        make=TEXT, model=TEXT, colour=TEXT, year=INTEGER, mileage_km=INTEGER, price=NUMBER
    ),
    "Moderate this comment: Buy cheap watches now at my shop!": record(
        is_allowed=FLAG, category=one_of("spam", "abuse", "none"), confidence=NUMBER
    ),
    "Extract the match. Ajax beat Porto 3 to 1 in Amsterdam.": record(
        home=record(team=TEXT, goals=INTEGER), away=record(team=TEXT, goals=INTEGER), venue=TEXT
    ),
    "Extract the job. Remote data analyst at Finlo, needing SQL and Python, paying 52000.": record(
        job_title=TEXT, employer=TEXT, is_remote=FLAG, skills=several(TEXT), salary=INTEGER
    ),
    "Extract the prescription. Ibuprofen, 400 mg, three times a day for 5 days.": record(
        drug_name=TEXT, dose_mg=INTEGER, times_per_day=INTEGER, duration_days=INTEGER
    ),
    "Describe the country Peru.": record(
        name=TEXT, capital=TEXT, continent=TEXT, languages=several(TEXT, most=2), has_coast=FLAG
    ),
    "Extract the flat. 2 bedrooms, 61 square metres, in Ghent, 950 a month, no pets.": record(
        city=TEXT,
        bedrooms=INTEGER,
        area_square_metres=NUMBER,
        monthly_rent=NUMBER,
        allows_pets=FLAG,
    ),
    "Extract the commit. Priya changed 4 files in the parser to fix a crash.": record(
        author=TEXT, component=TEXT, files_changed=INTEGER, kind=one_of("fix", "feature", "docs")
    ),
    "Extract the payment. On Friday Leo sent Mia 35 pounds for the tickets.": record(
        sender=TEXT,
        recipient=TEXT,
        amount=NUMBER,
        currency=one_of("USD", "EUR", "GBP"),
        reference=TEXT,
    ),
    "Extract the course. Professor Diaz teaches Linear Algebra in room 12, for 6 credits.": record(
        course_name=TEXT, teacher=TEXT, room_number=INTEGER, credits=INTEGER
    ),
    "Extract the reading. Sensor T7 in the cellar shows 12 degrees and 80% humidity.": record(
        sensor_id=TEXT, location=TEXT, values=record(temperature=NUMBER, humidity=NUMBER)
    ),
    "Find the language and the intent: Wo ist mein Paket?": record(
        language=TEXT, intent=one_of("track_order", "cancel_order", "other"), is_urgent=FLAG
    ),
    "Extract the album. Blue by Joni Mitchell, from 1971, has 10 songs.": record(
        album_title=TEXT, artist=TEXT, release_year=INTEGER, track_count=INTEGER
    ),
    "Extract the pet. Bruno is a beagle of 4 years who weighs 11 kg and is vaccinated.": record(
        name=TEXT, breed=TEXT, age_years=INTEGER, weight_kg=NUMBER, is_vaccinated=FLAG
    ),
    "Extract the train. The 9:14 to Basel leaves from platform 6, and is 12 minutes late.": record(
        destination=TEXT, departure_time=TEXT, platform=INTEGER, delay_minutes=INTEGER
    ),
    "Extract the workout. Sam ran 8 km in 42 minutes, which felt easy.": record(
        athlete=TEXT, distance_km=NUMBER, duration_minutes=INTEGER, effort=one_of("easy", "hard")
    ),
    "Extract the server. db-3 has 16 cores and 64 GB, runs Debian and is healthy.": record(
        hostname=TEXT,
        hardware=record(cores=INTEGER, memory_gb=INTEGER),
        system=TEXT,
        is_healthy=FLAG,
    ),
    "Extract the table booking. Novak, 5 people, at 19:30, outside.": record(
        surname=TEXT, party_size=INTEGER, time=TEXT, seating=one_of("inside", "outside")
    ),
    "Describe the element iron.": record(
        name=TEXT, symbol=TEXT, atomic_number=INTEGER, state=one_of("solid", "liquid", "gas")
    ),
    "Extract the return. Order 9042, a kettle, came broken, and the buyer wants a refund.": record(
        order_id=INTEGER, product=TEXT, reason=TEXT, remedy=one_of("refund", "replacement")
    ),
}
_ASKS = {
    "get_weather": [
        "Is it raining in Dublin?",
        "Give me the temperature in Boston, in fahrenheit.",
        "What is the weather like in Nairobi?",
        "Do I need a coat in Oslo today?",
        "Check the weather in Lima, in celsius.",
    ],
    "search_flights": [
        "I need an economy seat from Paris to Tokyo.",
        "Look for flights from Delhi to Dubai for 4 people.",
        "Get 3 of us from Madrid to Berlin, in business.",
        "Are there flights from Cairo to Vienna for one?",
        "Fly 2 people from Perth to Sydney, in economy.",
    ],
    "read_file": [
        "Open README.md.",
        "Read the first 20 lines of setup.cfg.",
        "What is in logs/error.txt from line 100 to 150?",
        "Show me docs/index.html.",
        "Print lines 5 to 9 of app/models.py.",
    ],
    "convert_currency": [
        "Change 80 EUR into GBP.",
        "How much are 1200 INR in USD?",
        "Convert 15 CHF to SEK.",
        "What do 999 CAD make in EUR?",
        "I have 40 AUD. How many NZD is that?",
    ],
    "query_orders": [
        "Show 10 open orders of Globex.",
        "Find the last 3 cancelled orders of Initech.",
        "Get 20 shipped orders for Umbrella.",
        "Does Hooli have open orders? Show 2.",
        "Fetch 7 cancelled orders of Wonka.",
    ],
    "set_thermostat": [
        "Cool the bedroom to 18 degrees.",
        "Warm the office up to 22.",
        "Set the nursery to heat, at 20 degrees.",
        "Bring the garage down to 15 degrees.",
        "Make the lounge 23 degrees warm.",
    ],
    "create_ticket": [
        "Open a low-priority ticket about a typo in the footer.",
        "Report that exports time out.",
        "File an urgent ticket: payments fail.",
        "Log a request for a dark theme.",
        "Make a ticket for the broken search box.",
    ],
    "send_email": [
        "Thank jo@example.org for the flowers.",
        "Ask lee@example.org for the report.",
        "Tell max@example.org that I am ill today.",
        "Invite ana@example.org to lunch.",
        "Remind bo@example.org to pay the rent.",
    ],
}


def _tools_beside(name: str, count: int) -> list[str]:
    """Returns so many tools in a row, of which this is one. Its place among them varies."""
    names = list(_ASKS)
    index = names.index(name)
    return [names[(index - index % count + step) % len(names)] for step in range(count)]


HELD_OUT_SCHEMAS = SCHEMAS[1::2] + [
    reply(ask, schema, shown=index % 2 == 1) for index, (ask, schema) in enumerate(_RECORDS.items())
]
HELD_OUT_CALLS = TOOL_CALLS[1::2] + [
    call(asks[turn], *_tools_beside(name, 3 if (turn + index) % 2 else 1))
    for turn in range(5)
    for index, (name, asks) in enumerate(_ASKS.items())
]
