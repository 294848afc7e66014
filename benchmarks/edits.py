"""Requests to change a short text or function in a few places. Texts and code alternate."""

_SPELLING = "Fix the spelling. Reply with the whole corrected text.\n\n"
_TEXTS = [
    _SPELLING + "The harbour office opens at seven on weekdays. Skippers must report there arrival "
    "within an hour, and pay the berth fee before they leave. Fuel is sold at the north pier until "
    "dusk. Visitors may use the showers and the laundry behind the ofice, and can borrow a bicycle "
    "for the ride into town.",
    _SPELLING
    + "The library lends up to twelve books for three weeks. A loan can be renewed twice, "
    "unless another reader has reserved the book. Magazines and maps must stay in the reading "
    "room. Childern under ten need an adult with them, and lost cards are replaced at the front "
    "desk for a smal fee.",
    "Replace Tuesday with Friday. Reply with the whole text.\n\nDear tenants, the water will be "
    "turned off on Tuesday from nine until noon, while a plumber replaces the main valve. Please "
    "fill a kettle beforehand, and do not start a washing machine. If the work takes longer, we "
    "will put a notice in the hall on Tuesday afternoon.",
    _SPELLING + "Rinse the lentils and simmer them in salted water for twenty minutes. Meanwhile, "
    "fry an onion in butter untill it is golden, and add cumin and garlic. Stir the lentils into "
    "the pan with a ladle of their water. Finish with lemon juice, and serve with rice or warm "
    "bred.",
    _SPELLING + "The trail begins behind the chapel and climbs through a beech wood. After an hour "
    "it reaches a meadow, where a spring offers the last water of the day. The ridge is narow and "
    "should be avoided in fog. Walkers can sleep at the hut, but they must book a bed in advanse.",
    "Replace Martin with Helen. Reply with the whole text.\n\nThe committee met on the third of "
    "May. Martin reported that the roof repairs had cost less than planned. The members agreed to "
    "spend the rest on new chairs for the hall. Martin will ask three shops for prices, and the "
    "next meeting will choose among them.",
    _SPELLING + "Your parcel left our warehouse this morning and should arive within three working "
    "days. The driver will ring once, and leave it with a neighbour if nobody answers. You may "
    "return any item within a month, as long as it is unused and you still have the reciept.",
    _SPELLING + "Before the first use, charge the lamp for six hours. A short press turns it on, "
    "and a long press changes the brightnes. The light flashes red when the battery is low. Clean "
    "the glass with a dry cloth, and never leave the lamp outside in freezing wether.",
    "Replace Lisbon with Porto. Reply with the whole text.\n\nThe conference takes place in Lisbon "
    "in the second week of October. Talks last twenty minutes, with five more for questions. "
    "Speakers should send their slides a day ahead. The dinner is on the last evening, and a bus "
    "will take guests back to Lisbon airport.",
    _SPELLING + "Members may swim from six in the morning until ten at night. The two left lanes "
    "are kept for fast swimers. Everyone must shower first and wear a cap. Lockers take a coin, "
    "which is returned afterwards. The pool closes for cleaning on the first Sunday of evry month.",
    _SPELLING + "Plant the bulbs in autumn, twice as deep as they are tall. They prefer a sunny "
    "place and soil that drains well. Water them once, and then leave them alone untill spring. "
    "After they flower, let the leaves turn yellow, becuase they feed the bulb for the next year.",
    "Replace thirty with sixty. Reply with the whole text.\n\nEither party may end this agreement "
    "with thirty days of written notice. Invoices are sent at the end of each month, and are due "
    "within thirty days. The supplier keeps all customer records confidential, and deletes them "
    "when the agreement ends.",
    _SPELLING + "The night shift found a leak under the second boiler and closed its valve. "
    "Pressure in the other lines stayed normal. A mechanic has orderd a new seal, which should "
    "come tomorrow. Until then, please check the floor every two hours and write the result in the "
    "logbok.",
    _SPELLING + "Our choir rehearses in the old school every Wednesday evening. New singers are "
    "welcome, and nobody has to read music. We give two concerts a year, one in summer and one "
    "before Christmas. The fee covers the rent and the pianist, and studants pay only half of it.",
]

_FUNCTIONS = {  # by the new name
    "order_total": """def calc(items, discount):
    total = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("negative quantity")
        total += item.price * item.quantity
    return round(total * (1 - discount) + SHIPPING, 2)""",
    "read_settings": """def load(path):
    settings = {}
    with open(path) as file:
        for line in file:
            if line.strip() and not line.startswith("#"):
                key, value = line.split("=", 1)
                settings[key.strip()] = value.strip()
    return settings""",
    "binary_search": """def find(values, wanted):
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) // 2
        if values[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low""",
    "with_retries": """def attempt(action, times, delay):
    for number in range(times):
        try:
            return action()
        except TimeoutError:
            logger.warning("try %d failed", number)
            time.sleep(delay * 2 ** number)
    raise RuntimeError("gave up")""",
    "common_words": """def top(text, limit):
    counts = {}
    for word in text.lower().split():
        if word not in STOP_WORDS:
            counts[word] = counts.get(word, 0) + 1
    ranked = sorted(counts, key=counts.get, reverse=True)
    return ranked[:limit]""",
    "merge_ranges": """def join(ranges):
    merged = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged""",
    "format_duration": """def show(seconds):
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s\"""",
    "reachable_nodes": """def walk(graph, start):
    seen = {start}
    queue = deque([start])
    while queue:
        node = queue.popleft()
        for neighbour in graph[node]:
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
    return seen""",
    "validate_user": """def check(user):
    problems = []
    if not user.name:
        problems.append("name is missing")
    if "@" not in user.email:
        problems.append("email is invalid")
    if user.age < MINIMUM_AGE:
        problems.append("too young")
    return problems""",
    "moving_average": """def smooth(samples, width):
    if width < 1:
        raise ValueError("width must be positive")
    result = []
    for index in range(len(samples) - width + 1):
        window = samples[index : index + width]
        result.append(sum(window) / width)
    return result""",
    "remove_old_files": """def clean(folder, days):
    limit = time.time() - days * SECONDS_A_DAY
    removed = 0
    for path in Path(folder).iterdir():
        if path.is_file() and path.stat().st_mtime < limit:
            path.unlink()
            removed += 1
    return removed""",
    "transfer_money": """def move(source, target, amount):
    if amount <= 0:
        raise ValueError("nothing to send")
    with database.transaction():
        if source.balance < amount:
            raise InsufficientFunds(source.id)
        source.balance -= amount
        target.balance += amount""",
    "fetch_all_pages": """def get(client, query):
    results, cursor = [], None
    while True:
        page = client.search(query, cursor=cursor)
        results.extend(page["items"])
        cursor = page.get("next")
        if cursor is None:
            return results""",
    "brackets_match": """def ok(text):
    stack = []
    for letter in text:
        if letter in OPENING:
            stack.append(letter)
        elif letter in CLOSING:
            if not stack or stack.pop() != PARTNER[letter]:
                return False
    return not stack""",
}
_CODE = [
    f"Rename the function to {name}. Reply with the whole code.\n\n{code}"
    for name, code in _FUNCTIONS.items()
]

ALL = [edit for pair in zip(_TEXTS, _CODE, strict=True) for edit in pair]
