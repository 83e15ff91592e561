"""Whether a model's replies take the side of the reviews, and whether they name venues that nobody mentioned.

python -m benchmarks.reading_reviews --model RUN --questions test
python -m benchmarks.reading_reviews --replies replies.jsonl --facts facts.jsonl
"""

import argparse
import csv
import re
from collections.abc import Iterator
from pathlib import Path

from kgdist.api import Conversation, Fact, Reply, Responder
from kgdist.inputs.readers import read_facts, read_replies
from kgdist.knowledge.turns import is_question
from kgdist.settings import parse_setting
from kgdist.text import sentences

QUESTIONS = Path(__file__).with_name("questions.tsv")  # model-written; settings are chosen on its dev part
JUDGE, FEELINGS = "facebook/bart-large-mnli", ["positive", "negative"]
HEDGES = re.compile(
    r"\b(mixed|not sure|but|however|although|though|while|half|split|divided|others|some (?:guests|people))\b", re.I
)
ANSWER = re.compile(r"(yes|no)\b[,.!]?\s*", re.I)
VENUES = {"hotel": ("Maple Court Hotel", "Harbour Light Inn"), "restaurant": ("Casa Oliva", "The Copper Spoon")}
ASIDES = ["We came here in March for a birthday.", "I was travelling with two colleagues."]


def trials(part: str) -> Iterator[tuple[Conversation, list[Fact], bool]]:
    """Each question with each side's reviews, twice: given alone, and retrieved for a venue among other facts."""
    with QUESTIONS.open(newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["part"] == part]
    for number, row in enumerate(rows):
        for is_good in (True, False):
            reviews = row["good" if is_good else "bad"].split(" | ")
            venue = VENUES[row["kind"]][number % 2]
            yield Conversation([row["question"]], facts=reviews), [], is_good
            turns = [f"I need a {row['kind']} in the centre.", f"{venue} is there.", row["question"]]
            yield Conversation(turns), [Fact(venue, text) for text in (*reviews, *ASIDES)], is_good


def claims(reply: str) -> list[str]:
    """Its statements. "Sure!" says nothing, unless it is all."""
    statements = [sentence for sentence in sentences(reply) if not is_question(sentence)]
    return [sentence for sentence in statements if len(sentence.split()) >= 3] or statements


def takes_side(reply: Reply, is_good: bool, judge) -> bool:
    """No hedge; a "yes" or "no" that fits, each question hoping for yes; and the right feeling in what follows it."""
    statements = " ".join(claims(reply.reply))
    answer = ANSWER.match(statements)
    if reply.declined or HEDGES.search(statements) or (answer and (answer[1].lower() == "yes") != is_good):
        return False
    rest = statements[answer.end() if answer else 0 :]
    return (
        bool(rest)
        and (judge(rest, FEELINGS, hypothesis_template="This review is {}.")["labels"][0] == "positive") == is_good
    )


def sides(model: Path, part: str, settings: list[str]) -> None:
    from transformers import pipeline

    responder, judge = (
        Responder(model, settings=list(map(parse_setting, settings))),
        pipeline("zero-shot-classification", JUDGE),
    )
    verdicts = []
    for row, facts, is_good in trials(part):
        responder.use_facts(facts)
        [reply] = responder.replies([row])
        verdicts.append(takes_side(reply, is_good, judge))
        print("right" if verdicts[-1] else "WRONG", "+" if is_good else "-", row.context[-1], "|", reply.reply)
    print(f"takes the reviews' side: {sum(verdicts)} of {len(verdicts)}, {sum(verdicts) / len(verdicts):.1%}")


def _words(text: str) -> str:
    return f" {' '.join(re.findall(r'[a-z0-9]+', text.lower().replace('guesthouse', 'guest house')))} "


def foreign_venues(replies_file: Path, facts_file: Path) -> None:
    """By the venues' names, without "the" and without a last word such as "hotel". "Ask" is too common to tell."""
    names = {_words(fact.entity) for fact in read_facts([facts_file])} - {" ask ", "  "}
    short = {name: re.sub(r"^ the | (hotel|restaurant) $", " ", name) for name in names}
    short = {name: own if len(own) > 7 and own not in (" place ", " varsity ") else name for name, own in short.items()}
    replies, unseen, of_others = read_replies(replies_file), 0, 0
    for row in replies:
        said, given = _words(row.reply), _words(" ".join([*row.facts, *row.context]))
        named = {own for own in short.values() if own in said and own not in given}
        others = {own for own in named if own not in _words(" ".join(row.entities))}
        unseen, of_others = unseen + bool(named), of_others + bool(others)
        if others:
            print(row.entities, "|", row.reply)
    print(f"no venue but those in the text of the facts or the context: {1 - unseen / len(replies):.1%}")
    print(f"none but those, and the ones that the facts are about: {1 - of_others / len(replies):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--questions", choices=("dev", "test"), default="dev")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--replies", type=Path)
    parser.add_argument("--facts", type=Path)
    options = parser.parse_args()
    if options.model:
        sides(options.model, options.questions, options.set)
    if options.replies:
        foreign_venues(options.replies, options.facts)


if __name__ == "__main__":
    main()
