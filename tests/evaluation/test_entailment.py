import json

from kgdist.evaluation.entailment import claims
from tests.helpers import from_hub, kgdist, refused, write_rows

NLI = "cross-encoder/nli-deberta-v3-xsmall", "facebook/bart-large-mnli"
FACTS = ["The phone number is 555-0142.", "The wifi was painfully slow.", "Pets are not allowed."]


def test_questions_and_pleasantries_are_no_claims():
    assert claims("Sure! The wifi is slow. Shall I book it?") == ["The wifi is slow."]
    assert (claims("555-0142."), claims("Which day?")) == (["555-0142."], [])


def test_replies_that_contradict_their_facts_fail_though_their_numbers_are_faithful(tmp_path):
    wrong = ["The wifi is very fast.", "Yes, you can bring pets.", "Call them at 555-0142. The wifi is excellent."]
    rows = [{"reply": text, "facts": FACTS} for text in (*wrong, "Their number is 555-0142. Anything else?")]
    rows += [{"reply": "I do not know that.", "facts": FACTS, "declined": True}, {"reply": "It is a fine day."}]
    replies = write_rows(tmp_path / "replies.jsonl", rows)
    figures = json.loads(kgdist("evaluate", "--replies", replies, "--nli", from_hub(*NLI), "--json").stdout)
    assert (figures["faithfulness"], figures["entailment"], figures["judged"]) == (100, 25, 4)
    other = from_hub("sentence-transformers/all-MiniLM-L6-v2")
    assert "no NLI model" in refused("evaluate", "--replies", replies, "--nli", other)
