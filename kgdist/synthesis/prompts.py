"""What a teacher is asked, and how its replies are read. The wordings are plain enough for flan-t5-base."""

import re

from kgdist.knowledge.turns import is_question
from kgdist.text import count_words, sentences

OPENERS = ("When", "Who", "Where", "How many", "Why", "How long", "How much", "Which")
_LONGEST_TEXT = 2_000  # characters
_LABEL = re.compile(r"^(?:\d+\. )?[ *]*(?:(?:[\w-]+ )?(?:question|answer|q|a)\**:)?[ \"“*]*|[\"”*]+$", re.IGNORECASE)
_OF_THE_TEXT = re.compile(r"\b(?:the|this) (?:passage|text|article|paragraph|following)\b", re.IGNORECASE)
_WHOLE_SENTENCE = re.compile(r"[^a-z].*[.!。！]", re.DOTALL)
_LEAST_WORDS, _MOST_WORDS = 3, 30


def for_question(text: str) -> str:
    return f"{text[:_LONGEST_TEXT]}\n\nWrite a question that this text answers."


def for_follow_up(text: str) -> str:
    return f"{text[:_LONGEST_TEXT]}\n\nWrite a short follow-up question that this text answers."


def for_near_miss(topic: str, opener: str) -> str:
    """It is not shown the passage, which it could not help asking about."""
    return f'Write a question about "{topic}" that starts with "{opener}".'


def for_rewording(question: str) -> str:
    return f"Question: {question}\n\nWrite the same question with different words."


def for_reply(text: str, question: str) -> str:
    return (
        f"{text[:_LONGEST_TEXT]}\n\nAnswer this question from the text, in one whole sentence. "
        f'If it is unanswerable, say "unanswerable".\n{question}'
    )


def _lines(reply: str) -> list[str]:
    return list(filter(None, (_LABEL.sub("", line.strip()) for line in reply.splitlines())))


def question_in(reply: str) -> str:
    """The first that a person could ask who has not seen the text, if there is one."""
    asked = (one for line in _lines(reply) for one in sentences(line) if is_question(one))
    return next(
        (one for one in asked if _LEAST_WORDS <= count_words(one) <= _MOST_WORDS and not _OF_THE_TEXT.search(one)), ""
    )


def answer_in(reply: str) -> str:
    return next(iter(_lines(reply)), "")


def declines(reply: str) -> bool:
    return "unanswerable" in reply.lower()


def is_whole_sentence(answer: str) -> bool:
    return count_words(answer) > _LEAST_WORDS and bool(_WHOLE_SENTENCE.fullmatch(answer))
