"""A shop's bot, warm-started on 150 made-up chats and a FAQ of 40 rows. Do its answers follow when prices are edited?

python -m benchmarks.edited_prices --model RUN
"""

import argparse
import csv
import random
import re
from pathlib import Path

from benchmarks.harness import KGDIST, timed
from kgdist.api import Responder
from kgdist.cli.request import columns
from kgdist.files import json_lines, remove
from kgdist.records import Conversation

PRODUCTS = ["Ridge Tent", "Summit Stove", "Canyon Backpack", "Aurora Lantern", "Glacier Flask", "Meadow Hammock"]
PRODUCTS += ["Harbor Kayak Seat", "Cedar Camp Chair", "Drift Sleeping Bag", "Falcon Compass"]
SERVICES = ["Standard shipping", "Express shipping", "Gift wrapping", "A zip repair", "A yearly membership"]
# A fact, the questions that ask for it, and the answers that give it.
PRICE = (
    "{name} costs ${value}.",
    ["How much is {name}?", "What does {name} cost?", "What is the price of {name}?"],
    ["It costs ${value}.", "That is ${value}.", "The price is ${value}."],
)
WEIGHT = ("{name} weighs {value} grams.", ["How heavy is {name}?", "What does {name} weigh?"], ["It is {value} grams."])
WARRANTY = ("{name} has a warranty of {value} months.", ["Is there a warranty on {name}?"], ["Yes, {value} months."])
WAIT = ("{name} takes {value} days.", ["How long does {name} take?"], ["It takes {value} days.", "About {value} days."])
TOPICS = [(name, f"the {name}", kind) for name in PRODUCTS for kind in (PRICE, WEIGHT, WARRANTY)]
TOPICS += [("", name.lower(), kind) for name in SERVICES for kind in (PRICE, WAIT)]  # these have no entity


def write_faq(path: Path, values: list[int]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["entity", "text"])
        for (entity, name, kind), value in zip(TOPICS, values):
            writer.writerow([entity, kind[0].format(name=name[0].upper() + name[1:], value=value)])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a copying model to start from")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark/faq"))
    options, draw = parser.parse_args(), random.Random(0)
    remove(work := options.work)
    work.mkdir(parents=True)
    values, chats = [draw.randint(*((200, 990) if kind is WEIGHT else (3, 99))) for _, _, kind in TOPICS], []
    for (_, name, (_, questions, answers)), value in draw.choices(list(zip(TOPICS, values)), k=150):
        opening = draw.choice([[], ["Hello!", "Hi, how can I help?"]])
        chats.append(
            Conversation([*opening, draw.choice(questions).format(name=name)], draw.choice(answers).format(value=value))
        )
    (work / "chats.jsonl").write_bytes(json_lines(chats))
    inputs = "--train", work / "chats.jsonl", "--facts", write_faq(work / "faq.csv", values)
    timed(*KGDIST, "prepare", "--config", "copy", *inputs, "--tokenizer", options.model, "--out", work / "data")
    start = "--init-from", options.model, "--data", work / "data"
    print(f"trained in {timed(*KGDIST, 'train', '--config', 'copy', *start, '--out', work / 'run').seconds:.0f} s")

    table = [("prices", "right", "of")]
    edited = [value + draw.randint(5, 150) * (kind is PRICE) for value, (_, _, kind) in zip(values, TOPICS)]
    for label, current in {"as trained": values, "edited": edited}.items():
        responder, outcomes = Responder(work / "run", write_faq(work / f"{label}.csv", current)), []
        for (_, name, kind), value in zip(TOPICS, current):
            for question in kind[1] if kind is PRICE else ():
                reply = responder.reply(question.format(name=name)).text
                outcomes.append(re.findall(r"\d+", reply) == [str(value)])
                if not outcomes[-1]:
                    print(f"{label}: {question.format(name=name)!r} gave {reply!r}, not ${value}")
        table.append((label, str(sum(outcomes)), str(len(outcomes))))
    print(columns(table))


if __name__ == "__main__":
    main()
