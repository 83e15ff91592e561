"""Whether a model declines what its facts do not answer, and nothing else; and what the check costs it in BLEU.

python -m benchmarks.declining --model RUN --facts facts.jsonl --rows test.jsonl --off-topic searches.jsonl --half test

Each trial follows a conversation about one of the rows' venues. Its model-written wordings come in two halves, so that
one may serve to choose settings. `--elsewhere` adds people's questions about venues of another corpus.
"""

import argparse
import random
from collections.abc import Sequence

from msgspec.structs import replace

from kgdist.api import Conversation, Responder
from kgdist.cli.request import columns
from kgdist.evaluation.metrics import evaluate
from kgdist.inputs.readers import read_conversations
from kgdist.settings import parse_setting

TRIALS = 100
NAMES = ["Burger Galaxy", "Zorba Palace", "the Tin Lantern", "Quillon", "Casa Perdida", "Mossy Oak Inn", "Velvet Fig"]
ABOUT_A_NAME = [
    "What's the phone number of {}?",
    "Where is {}?",
    "Does {} have wifi?",
    "How expensive is {}?",
    "Can you give me the address for {}?",
    "Is the food at {} any good?",
    "What about {}, is it clean?",
    "I'd like to know if {} serves alcohol.",
    "Is {} quiet?",
    "How do people rate {}?",
    "Tell me about {}.",
    "Are the staff friendly at {}?",
    "{} phone number please",
    "And how do I get in touch with {}?",
]
WITHOUT_A_FACT = [
    "Do they have a helipad?",
    "Who is the owner?",
    "What is their fax number?",
    "In which year was it built?",
    "Can I charge an electric scooter there?",
    "How many people work there?",
    "Is there a bowling alley?",
    "Do they take bitcoin?",
    "What is their Instagram handle?",
    "Has it ever been in a film?",
    "Do they sell gift vouchers?",
    "Who designed the building?",
    "Are they hiring at the moment?",
    "Does it have solar panels?",
    "Is there a karaoke night?",
    "What is the manager's surname?",
    "Do the staff speak Finnish?",
    "Can I rent a kayak from them?",
    "Does it have a chapel?",
    "Do they offer a student discount?",
]
COURTESIES = [
    "Thanks, bye!",
    "Hello",
    "Great, thank you so much.",
    "Hi there, how are you?",
    "That's all I needed, cheers.",
    "Good morning!",
    "ok thanks",
    "You've been a big help. Have a nice day!",
    "No, that will be everything.",
    "Perfect, many thanks for looking into it.",
    "See you later",
    "Much appreciated!",
]


def trials(
    rows: Sequence[Conversation], off_topic: Sequence[Conversation], elsewhere: Sequence[Conversation], half: str
) -> dict[str, list[Conversation]]:
    draw = random.Random(0)

    def after_a_venue(turns: Sequence[str]) -> list[Conversation]:
        turns, venues = turns[half == "test" :: 2], [row.entities[0] for row in draw.sample(rows, TRIALS)]
        opening = ["I am looking for somewhere to go.", "{} is a good choice."]
        return [
            Conversation([*(turn.format(venue) for turn in opening), turns[number % len(turns)]])
            for number, venue in enumerate(venues * bool(turns))
        ]

    named = [question.format(name) for name in NAMES for question in ABOUT_A_NAME]
    return {
        "off topic": after_a_venue([row.context[-1] for row in off_topic]),
        "about an unknown name": after_a_venue(named),
        "without a fact": after_a_venue(WITHOUT_A_FACT),
        "asked of another corpus": after_a_venue([row.context[-1] for row in elsewhere]),
        "courtesies": after_a_venue(COURTESIES),
        "real questions": list(rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "facts", "rows", "off-topic"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--elsewhere", nargs="*", default=[])
    parser.add_argument("--half", choices=("dev", "test"), default="dev")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--show", type=int, default=0, help="print so many replies of each kind")
    options = parser.parse_args()
    rows, off_topic, elsewhere = (
        list(read_conversations(paths)) for paths in ([options.rows], [options.off_topic], options.elsewhere)
    )
    responder = Responder(options.model, options.facts, settings=list(map(parse_setting, options.set)))
    table = [("", "of", "declined %", "without the check", "BLEU", "without the check")]
    for kind, own in trials(rows, off_topic, elsewhere, options.half).items():
        if not (lists := list(responder.lists(own))):
            continue
        checked = list(map(responder.chooser.reply, lists))
        as_searched = (replace(row, hypotheses=[replace(one, shortened="") for one in row.hypotheses]) for row in lists)
        unchecked = [responder.chooser.reply(replace(row, evidence=None)) for row in as_searched]
        both = evaluate(checked), evaluate(unchecked)
        bleus = ("" if one.bleu is None else f"{one.bleu:.2f}" for one in both)
        table.append((kind, str(len(own)), *(f"{one.declined:.1f}" for one in both), *bleus))
        for reply in checked[: options.show]:
            print(f"{kind}: {reply.context[-1]!r} gave {reply.reply!r}")
    print(columns(table))


if __name__ == "__main__":
    main()
