"""The benchmarks' prompts."""

from itertools import product

from tests.support.prompts import chat


def question_of(prompt: str) -> str:
    """Returns the prompt without SmolLM2's chat template, for use with another template."""
    before, after = chat("\0").split("\0")
    return prompt.removeprefix(before).removesuffix(after)


# The replies to these mostly repeat the prompt, which suits a lookup.
EDIT = [
    chat(
        "Fix the spelling. Reply with the whole corrected text.\n\n"
        "The harbour office opens at seven on weekdays. Skippers must report there arrival within "
        "an hour, and pay the berth fee before they leave. Fuel is sold at the north pier until "
        "dusk. Visitors may use the showers and the laundry behind the ofice, and can borrow a "
        "bicycle for the ride into town. In a storm, all boats must double their lines."
    ),
    chat(
        "Rename the function to order_total. Reply with the whole code.\n\n"
        "def calc(items, discount):\n"
        "    total = 0\n"
        "    for item in items:\n"
        "        if item.quantity < 0:\n"
        '            raise ValueError("negative quantity")\n'
        "        total += item.price * item.quantity\n"
        "    if total > FREE_SHIPPING:\n"
        "        return round(total * (1 - discount), 2)\n"
        "    return round(total * (1 - discount) + SHIPPING, 2)"
    ),
]
CHAT = [
    chat("What is the difference between weather and climate?"),
    chat("How can I get better at public speaking?"),
    chat("Explain how a vaccine works."),
]
# Short replies to these repeat next to nothing.
FRESH = [
    chat(f"{ask} {topic}.")
    for topic, ask in product(
        ("volcanoes", "chess", "bread", "jazz", "tides", "glass", "owls", "Rome"),
        ("Tell me about", "Describe", "Write a story about", "Give the history of"),
    )
]
