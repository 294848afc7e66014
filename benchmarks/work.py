"""The benchmarks' questions. Tables that share an engine take theirs from different lists."""

from benchmarks import edits

CHAT_REPLY = {"max_tokens": 64}
EDIT_REPLY = {"max_tokens": 128}  # An edit ends by itself before this.

# The replies to these mostly repeat the prompt, which suits a lookup.
EDITS, MORE_EDITS = edits.TEXTS[:15], edits.TEXTS[15:28]
MIXED_EDITS = edits.TEXTS[28:]

CHATS = [
    "Why do leaves change colour in autumn?",
    "What is the difference between weather and climate?",
    "How can I get better at public speaking?",
    "Explain how a vaccine works.",
    "What should I think about before I adopt a dog?",
    "How does a bank decide whom to lend money to?",
    "What caused the First World War?",
    "How do I keep a sourdough starter alive?",
    "Why is the sky blue by day and red at sunset?",
    "What makes a password hard to guess?",
    "How does a heat pump warm a house in winter?",
    "What are the arguments for and against a four-day working week?",
    "How should I train for my first half marathon?",
    "What does a database index do?",
    "Why do some languages have grammatical gender?",
    "How do bees find their way home?",
    "What is inflation, and why does it matter?",
    "How can I help a child who is afraid of the dark?",
    "Why did the printing press matter so much?",
    "How does a jury trial work?",
    "Why does ice float?",
    "How do I write a clear email?",
    "What is a black hole?",
    "How do tides come about?",
    "What should I look for in a used car?",
    "Why do we dream?",
    "How does a patent protect an inventor?",
    "What is the role of a referee in football?",
    "How can a town make cycling safer?",
    "Why do onions make us cry?",
]
MORE_CHATS = [
    "What happens in the body when we sleep?",
    "How do I prepare for a job interview?",
    "Why are coral reefs dying?",
    "Explain how satellite navigation finds my position.",
    "What is the best way to learn an instrument as an adult?",
    "How does compound interest work?",
    "Why did the Roman Empire fall?",
    "What should I pack for a week of hiking?",
    "How does a compiler differ from an interpreter?",
    "What makes a good photograph?",
    "How do earthquakes happen?",
    "How can a team give each other useful feedback?",
    "Why does bread go stale?",
    "What does a central bank do?",
    "How do I grow tomatoes on a balcony?",
    "Why do aeroplanes stay in the air?",
]
MIXED_CHATS = [
    "How does a refrigerator keep food cold?",
    "What is the point of a code review?",
    "How can I spend less on groceries?",
    "Why do birds migrate?",
    "What should a rental contract cover?",
    "How is paper recycled?",
    "What is a good way to remember names?",
    "Why do we have leap years?",
]
_SUBJECTS = [
    "a bicycle's gears work",
    "cheese is made",
    "an election is counted",
    "a river shapes its valley",
    "email reaches its recipient",
    "the heart pumps blood",
    "a library sorts its books",
    "a wind turbine makes electricity",
    "a bridge carries its load",
    "stars are born",
    "coffee is roasted",
    "insurance spreads risk",
    "a camera focuses",
    "soil is formed",
    "a lock and key work",
    "glass is blown",
    "a rainbow appears",
    "a submarine dives",
    "honey is made",
    "a battery stores energy",
    "a volcano erupts",
    "a microwave heats food",
    "a ship stays afloat",
    "the lungs take in oxygen",
    "a piano makes sound",
    "salt is harvested",
    "a glacier moves",
    "a barcode is read",
    "wool is spun",
    "a dam holds back water",
    "an auction sets a price",
    "a telescope magnifies",
    "a spider builds its web",
    "a lift is kept safe",
    "tea is dried",
    "a desert forms",
    "a census is taken",
    "a clock keeps time",
    "a seed sprouts",
    "a canal lock lifts a boat",
]
PREDICTED = [f"Explain in detail how {subject}." for subject in _SUBJECTS]
# The replies to the first make a corpus, and the second ask the same things in other words.
ASKED_BEFORE = [f"Tell me how {subject}." for subject in _SUBJECTS]
ASKED_AGAIN = [f"Can you explain how {subject}?" for subject in _SUBJECTS]


def _every_pair(forms: list[str], fillers: list[str]) -> list[str]:
    """Returns each form with each filler, in an order in which neighbours differ in both."""
    return [
        forms[(index + lap) % len(forms)].format(filler)
        for lap in range(len(forms))
        for index, filler in enumerate(fillers)
    ]


# The replies to the rest repeat next to nothing.
_LANGUAGES = "French German Spanish Italian Dutch Portuguese Swedish Polish"
TRANSLATIONS = _every_pair(
    [f"Translate into {language}: {{}}" for language in _LANGUAGES.split()],
    [
        "The train leaves early tomorrow morning.",
        "My sister has bought a small house.",
        "We would like a table near the window.",
        "It has been raining since Tuesday.",
        "Where can I find the nearest pharmacy?",
        "The children are playing in the garden.",
        "I forgot my keys at the office.",
        "This soup needs a little more salt.",
        "He reads the newspaper every evening.",
        "The museum is closed on Mondays.",
        "Could you speak more slowly, please?",
        "Our neighbours have three black cats.",
        "She is learning to play the violin.",
        "The bridge was built a century ago.",
        "They walked along the beach until sunset.",
        "How much does this coat cost?",
        "The doctor will see you in an hour.",
        "I have never seen so much snow.",
        "Please close the door behind you.",
        "The market opens before dawn.",
        "His grandfather was a fisherman.",
        "We missed the last bus home.",
    ],
)
_ANIMALS = "owls whales camels penguins otters frogs wolves bats giraffes crabs pandas eagles"
_ANIMALS += " snails tigers beavers sharks ants moles swans lizards goats seals"
ANSWERS = _every_pair(
    [
        "Answer briefly: what do {} eat?",
        "Answer briefly: where do {} live?",
        "Answer briefly: what threatens {}?",
        "Answer briefly: how do {} move?",
        "Answer briefly: how long do {} live?",
        "Answer briefly: when do {} sleep?",
        "Answer briefly: how big do {} grow?",
        "Answer briefly: how do {} raise their young?",
    ],
    _ANIMALS.split(),
)
_HEROES = "baker pilot fox queen robot sailor teacher thief painter miner nurse giant clown judge"
_HEROES += " farmer witch doctor dragon shepherd poet soldier tailor ghost merchant"
_STORIES = _every_pair(
    [
        "Write a story about a {} who gets lost.",
        "Tell a long tale of a {} with a secret.",
        "Write a scene about a {} in a storm.",
        "Begin a novel about a {} who finds a map.",
        "Write a fable about a {} far from home.",
        "Tell a story about a {} who cannot sleep.",
        "Write a mystery about a {} on a train.",
        "Write a legend of a {} and a river.",
    ],
    _HEROES.split(),
)
STORIES, SPARE = _STORIES[:174], _STORIES[174:]
