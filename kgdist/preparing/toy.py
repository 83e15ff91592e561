"""A synthetic corpus that can be solved only by reading the facts.

Each venue's dish, drink, street and closing hour are drawn at random, and no dev or test venue occurs in
training, so neither its name nor the question says anything about the answer.
"""

import itertools
import random
from pathlib import Path

from kgdist.errors import KgdistError
from kgdist.files import json_lines, write_bytes
from kgdist.records import Conversation, Fact

_VALUES = {
    "dish": ["pizza", "ramen", "tacos", "curry", "falafel", "paella", "sushi", "goulash"],
    "drink": ["lemonade", "cider", "espresso", "cocoa", "kefir", "matcha", "horchata", "lassi"],
    "street": ["maple", "harbour", "castle", "mill", "station", "abbey", "river", "market"],
    "hour": ["4", "5", "6", "7", "8", "9", "10", "11"],
}
_FACTS = {
    "dish": "the kitchen is known for {}",
    "drink": "regulars come for the {}",
    "street": "the entrance is on {} street",
    "hour": "the doors close at {}",
}
_QUESTIONS = {
    "dish": ["what should i eat at {} ?", "which dish is best at {} ?"],
    "drink": ["what should i drink at {} ?", "i am thirsty and near {}"],
    "street": ["where is {} ?", "how do i find {} ?"],
    "hour": ["when does {} close ?", "how late can i go to {} ?"],
}
_ANSWERS = {
    "dish": "{} is the dish to order there",
    "drink": "{} is what everyone drinks there",
    "street": "{} street is where you will find it",
    "hour": "{} in the evening is closing time",
}
_SYLLABLES = ["ba", "do", "fi", "gu", "ka", "lo", "mi", "nu", "pa", "ro", "si", "tu", "va", "zo"]
_PEOPLE = ["my sister", "my brother", "a friend", "my neighbour", "our teacher", "my cousin", "the boss", "my aunt"]
_PASTIMES = ["running", "swimming", "painting", "reading", "cooking", "dancing", "hiking", "singing", "fishing"]
_DAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_TIMES = ["morning", "afternoon", "evening", "night"]


def write_toy_corpus(folder: Path, venues: int = 1500, seed: int = 0) -> dict[str, list[str]]:
    """Write the five input files, and return them by input name."""
    rng = random.Random(seed)
    names = rng.sample(["".join(parts) for parts in itertools.product(_SYLLABLES, repeat=3)], venues)
    rows: dict[str, list] = {name: [] for name in ("general", "train", "dev", "test", "facts")}
    for number, name in enumerate(names):
        split = {0: "dev", 1: "test"}.get(number % 30, "train")
        for topic, values in _VALUES.items():
            value = rng.choice(values)
            rows["facts"].append(Fact(name, _FACTS[topic].format(value)))
            question = rng.choice(_QUESTIONS[topic]).format(rng.choice(["", "@", "#"]) + name)
            rows[split].append(Conversation([question], _ANSWERS[topic].format(value)))
    for person, pastime, day, time in itertools.product(_PEOPLE, _PASTIMES, _DAYS, _TIMES):
        response = rng.choice([f"{pastime} on {day} sounds like fun", f"i hope you enjoy your {time} of {pastime}"])
        rows["general"].append(Conversation(["any plans ?", f"i go {pastime} with {person} on {day} {time}"], response))
    contents = {folder / f"{name}.jsonl": json_lines(content) for name, content in rows.items()}
    if taken := [path for path, content in contents.items() if path.exists() and path.read_bytes() != content]:
        raise KgdistError(f"{taken[0]} is not the toy corpus, and is never replaced; choose another --out")
    for path, content in contents.items():
        write_bytes(path, content)
    return {name: [str(folder / f"{name}.jsonl")] for name in rows}
