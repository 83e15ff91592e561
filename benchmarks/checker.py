"""How well a trained checker, and words alone, tell a supported reply from another.

python -m benchmarks.checker --checker RUN --data DATA
python -m benchmarks.checker --checker RUN --labelled rows.jsonl

With --data, each dev row's response stands against the response to the likest question about another entity. Both get
the first one's retrieved facts, and names are masked.
Rows of --labelled have `context`, `facts`, `reply` and `supported`.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from kgdist.compression import read_bytes
from kgdist.data.dataset import Dataset
from kgdist.knowledge.turns import reader_of
from kgdist.models.checker.claims import Claim
from kgdist.models.checker.judge import Judge


def masked(text: str, names: list[str]) -> str:
    """A name also goes where only its first words stand, or with other spacing and apostrophes."""
    for name in names:
        words = ["['’ ]?".join(map(re.escape, word)) for word in re.findall(r"\w+", name.removeprefix("the "))]
        rest = "".join(rf"(?:\W*{word})?" for word in words[1:])
        text = re.sub(rf"\b(?:the )?{words[0]}{rest}\b", "the place", text, flags=re.IGNORECASE)
    return text


def swapped(data: Path) -> list[tuple[Claim, bool]]:
    rows = [row for row in Dataset(data).rows("grounded", "dev") if row.response and row.facts and row.entities]
    questions = [masked(row.context[-1], row.entities) for row in rows]
    vectors, claims = TfidfVectorizer(stop_words="english").fit_transform(questions), []
    for row, question, likeness in zip(rows, questions, (vectors @ vectors.T).toarray()):
        other = next(rows[n] for n in np.argsort(-likeness, kind="stable") if not {*rows[n].entities} & {*row.entities})
        facts = [masked(fact, row.entities) for fact in row.facts]
        claims += [(Claim(facts, question, masked(one.response, one.entities)), one is row) for one in (row, other)]
    return claims


def word_share(claim: Claim) -> float:
    reader = reader_of("english")
    said = reader.claimed(claim.pair[1])
    return len(said & reader.matters(" ".join(claim.facts))) / max(len(said), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checker", required=True)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path)
    source.add_argument("--labelled", type=Path)
    options = parser.parse_args()
    if options.data:
        claims, truths = zip(*swapped(options.data))
    else:
        rows = list(map(json.loads, read_bytes(options.labelled).splitlines()))
        claims, truths = zip(
            *((Claim(row["facts"], row["context"][-1], row["reply"]), row["supported"]) for row in rows)
        )
    chances, truths = np.array(Judge(options.checker, "auto")(claims)), np.array(truths)
    by_words, passed = roc_auc_score(truths, list(map(word_share, claims))), chances > 0.5
    print(f"{len(claims)} claims; the share of their words in the facts has AUC {by_words:.3f}")
    print(f"the checker has AUC {roc_auc_score(truths, chances):.3f}, and at even odds:")
    print(f"  balanced accuracy {100 * balanced_accuracy_score(truths, passed):.1f}")
    print(f"  passes {passed[truths].mean():.0%} of the supported, and {passed[~truths].mean():.0%} of the others")


if __name__ == "__main__":
    main()
