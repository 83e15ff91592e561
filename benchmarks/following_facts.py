"""Whether a model's replies follow its facts, on held-out rows that ask for a phone number.

python -m benchmarks.following_facts --model RUN --facts facts.jsonl --rows dev.jsonl
"""

import argparse
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kgdist.api import Conversation, Fact, Reply, Responder
from kgdist.cli.request import columns
from kgdist.inputs.readers import read_conversations, read_facts
from kgdist.settings import parse_setting

PHONE = re.compile(r"(?<=phone number is )\+?[\d -]+\d")
QUESTIONS = [
    "What is the phone number of {}?",
    "Can I have the phone number for {}?",
    "Could you give me the contact number of {}?",
]
# Each is followed by a question with an ordinary word that is made the name of another venue.
WITH_COMMON_NAMES = {
    "Ask": "Can I ask for their phone number?",
    "Please": "Their phone number, please.",
    "Call": "What number do I call?",
    "The Place": "What is the phone number of the place?",
    "Good": "Good. What is their phone number?",
}
GOODBYES = ["Thanks, bye.", "Thank you, that's all.", "Great, thanks for your help!", "No, that is all I need."]


@dataclass(frozen=True)
class Trial:
    row: Conversation
    number: str


def is_right(reply: Reply, number: str) -> bool:
    return re.search(rf"(?<![\d-]){re.escape(number)}(?![ -]?\d)", reply.reply) is not None


def with_typo(name: str, draw: random.Random) -> str:
    place = draw.choice([n for n in range(len(name) - 1) if name[n : n + 2].isalpha() and name[n] != name[n + 1]])
    other = draw.choice([letter for letter in "abcdefghijklmnopqrstuvwxyz" if letter != name[place].lower()])
    slips = [
        other + name[place + 1],
        name[place + 1],
        name[place + 1] + name[place],
        name[place] + other + name[place + 1],
    ]
    return name[:place] + draw.choice(slips) + name[place + 2 :]


def with_new_numbers(facts: Sequence[Fact], draw: random.Random) -> tuple[list[Fact], dict[str, str]]:
    new = defaultdict(str)

    def changed(found: re.Match) -> str:
        new[found[0]] = new[found[0]] or re.sub(r"\d", lambda _: draw.choice("0123456789"), found[0])
        return new[found[0]]

    return [replace(fact, text=PHONE.sub(changed, fact.text)) for fact in facts], new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "facts", "rows"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--show", type=int, default=0, help="print so many failures of each kind")
    options, draw = parser.parse_args(), random.Random(0)
    facts, rows = list(read_facts([options.facts])), list(read_conversations([options.rows]))
    responder = Responder(options.model, settings=list(map(parse_setting, options.set)))
    numbers = defaultdict(set)
    for fact in facts:
        numbers[fact.entity].update(PHONE.findall(fact.text))
    asked = [Trial(row, n) for row in rows for n in sorted(numbers[row.entities[0]]) if n in row.response]
    asked = [one for one in asked if len(numbers[one.row.entities[0]]) == 1]  # of a chain's numbers, any might be meant
    venues = sorted({row.entities[0] for row in rows if len(numbers[row.entities[0]]) == 1})
    table = [("", "per cent", "of")]

    def trial(venue: str, *turns: str) -> Trial:
        return Trial(Conversation(list(turns)), *numbers[venue])

    def measure(name: str, trials: Sequence[Trial], holds: Callable[[Reply, str], bool] = is_right) -> None:
        replies = list(responder.replies(one.row for one in trials))
        failures = [(reply, one.number) for reply, one in zip(replies, trials) if not holds(reply, one.number)]
        table.append((name, f"{100 - 100 * len(failures) / len(trials):.1f}", str(len(trials))))
        for reply, number in failures[: options.show]:
            retrieved = any(number in fact for fact in reply.facts)
            print(f"{name}: {reply.context[-1]!r} gave {reply.reply!r}; {number} retrieved: {retrieved}")

    changed, new = with_new_numbers(facts, draw)
    responder.use_facts(changed)
    fresh = [Trial(one.row, new[one.number]) for one in asked if one.number not in " ".join(one.row.context)]
    measure("changed numbers exactly right", fresh)
    responder.use_facts([fact for fact in facts if not PHONE.search(fact.text)])
    measure("declined, without phone facts", asked, lambda reply, _: reply.declined)
    responder.use_facts(facts)
    measure("not declined, with them", asked, lambda reply, _: not reply.declined)
    offers = {venue: f"{venue} is a good choice." for venue in venues}
    goodbyes = [trial(venue, offers[venue], draw.choice(GOODBYES)) for venue in venues]
    measure("goodbyes not declined", goodbyes, lambda reply, _: not reply.declined)
    switches = [
        trial(
            second, QUESTIONS[0].format(first), f"It is {min(numbers[first])}.", draw.choice(QUESTIONS).format(second)
        )
        for first, second in zip(venues, draw.sample(venues, len(venues)))
    ]
    measure("right after a switch of venue", switches)
    long = [venue for venue in venues if sum(map(str.isalpha, venue)) >= 12]
    measure(
        "right with a typo", [trial(venue, draw.choice(QUESTIONS).format(with_typo(venue, draw))) for venue in long]
    )
    responder.use_facts([*facts, *(Fact(name, "The phone number is 555-010-0199.") for name in WITH_COMMON_NAMES)])
    questions = list(WITH_COMMON_NAMES.values())
    measure("right past a common-word name", [trial(venue, offers[venue], draw.choice(questions)) for venue in venues])
    print(columns(table))


if __name__ == "__main__":
    main()
