"""The prompts that the tests share. No head is trained on them."""


def chat(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


LOOP = "one two three four five six " * 8
# Plain decoding carries this on as it stands, so every method drafts it well.
CYCLE = "red green blue yellow " * 8 + "red green"

# Token ids for the tiny models: one that repeats, and one that does not.
TINY_PROMPTS = [[3, 4, 5, 6] * 5, [9, 8, 7]]

EIGHT = [
    chat("Why do leaves change colour in autumn?"),
    chat("I have an interview tomorrow. Any advice?"),
    chat("Could you tell me what a compiler does?"),
    chat("My basil keeps wilting. What am I doing wrong?"),
    chat("Sum up the causes of the French Revolution."),
    chat("Is it better to rent or to buy a home, and why?"),
    chat("Repeat exactly: The ferry leaves at nine, and the last one returns at half past six."),
    CYCLE,
]

_ASKS = ("Tell me about", "Describe", "Write a story about", "Give the history of")
_TOPICS = ["owls", "glass", "tides", "Rome", "bicycles", "winter", "libraries", "salt", "deserts"]
_TOPICS += ["clocks", "rivers", "paper", "trains", "honey", "maps", "bridges"]
SIXTY_FOUR = [chat(f"{ask} {topic}.") for topic in _TOPICS for ask in _ASKS]

LOOPING = {"prompt": [5] * 9, "max_tokens": 60, "logit_bias": {"5": 100}, "temperature": 0}
