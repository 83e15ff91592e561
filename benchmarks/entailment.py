"""How often the `entailment` figure is right about replies whose answer is known.

python -m benchmarks.entailment --nli cross-encoder/nli-deberta-v3-xsmall facebook/bart-large-mnli
"""

import argparse
import time
from collections.abc import Iterator
from statistics import fmean

from kgdist.cli.request import columns
from kgdist.evaluation.entailment import Judge
from kgdist.records import Reply

# Model-written and model-labelled: a fact, a reply that it supports, and one that it contradicts.
CASES = [
    ("The phone number is 555-0142.", "You can call them at 555-0142.", "You can call them at 555-0871."),
    ("The address is 48 Mill Road.", "They are located at 48 Mill Road.", "They are located at 12 King Street."),
    ("They serve Thai food.", "{} serves Thai cuisine.", "{} serves Mexican cuisine."),
    ("Pets are not allowed.", "No, you cannot bring pets.", "Yes, you can bring pets."),
    ("A room costs $120 a night.", "It is $120 per night. Shall I book it?", "It is $85 per night. Shall I book it?"),
    ("The rating is 4.5.", "{} is rated 4.5.", "{} is rated 2.9."),
    ("They have live music.", "Yes, there is live music.", "No, they do not have live music."),
    ("The kitchen closes at 10 pm.", "Food is served until 10 pm.", "The kitchen stays open all night."),
    ("Parking is free for guests.", "Guests do not pay for parking.", "Guests must pay for parking."),
    ("They do not serve alcohol.", "No, {} does not serve alcohol.", "Yes, {} serves alcohol."),
    ("The wifi was painfully slow.", "Guests say that the wifi is slow.", "Guests say that the wifi is fast."),
    ("Our room was spotless.", "Yes, the rooms at {} are clean.", "No, the rooms at {} are dirty."),
    ("The staff were rude to us.", "One guest found the staff impolite.", "The staff are friendly. Anything else?"),
    ("The portions are huge.", "Reviewers say the portions are large.", "Reviewers say the portions are small."),
    ("Traffic kept us awake all night.", "It can be noisy at night.", "It is very quiet at night."),
    ("The bed was so comfortable.", "Sure! The beds are comfortable.", "Sadly, the beds are uncomfortable."),
    ("Far too expensive for what you get.", "Guests think it is overpriced.", "Guests think it is good value."),
    ("We had a stunning view of the river.", "{} has beautiful views.", "The views at {} are disappointing."),
    ("Breakfast was cold and tasteless.", "The breakfast is not good.", "The breakfast is delicious."),
    ("We waited an hour for our food.", "The service can be slow.", "The service is very quick."),
]
VENUES = ["Maple Court", "Casa Oliva", "The Copper Spoon"]


def labelled() -> Iterator[tuple[str, Reply]]:
    """Each fact stands among five others. A supported reply is also tried with only those."""
    for number, (fact, supported, contradicted) in enumerate(CASES):
        for turn, venue in enumerate(VENUES):
            others = [CASES[(number + 3 * step + turn) % len(CASES)][0] for step in range(1, 6)]
            facts = [*others[: 2 * turn], fact, *others[2 * turn :]]
            for kind, text, own in (
                ("supported", supported, facts),
                ("contradicted", contradicted, facts),
                ("without grounds", supported, others),
            ):
                yield kind, Reply(id=number, context=[], reply=text.format(venue), facts=own, entities=[venue])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nli", nargs="+", default=["cross-encoder/nli-deberta-v3-xsmall"])
    kinds, replies = zip(*labelled())
    rows = [(f"right, of {len(replies)}", *dict.fromkeys(kinds), "all", "ms a reply")]
    for name in parser.parse_args().nli:
        judge, began = Judge(name, "auto"), time.perf_counter()
        right = [entailed == (kind == "supported") for kind, (entailed, _) in zip(kinds, judge.counts(replies))]
        shares = [fmean(one for kind, one in zip(kinds, right) if kind == own) for own in dict.fromkeys(kinds)]
        seconds = (time.perf_counter() - began) / len(replies)
        rows.append((name, *(f"{share:.1%}" for share in (*shares, fmean(right))), f"{1e3 * seconds:.0f}"))
    print(columns(rows))


if __name__ == "__main__":
    main()
