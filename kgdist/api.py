"""Replies from facts, by a trained model or by quoting, for notebooks and programs.

responder = Responder("runs/copy", facts="facts.jsonl")
responder.reply("What is the phone number of Luna Verde?").text
"""

from kgdist.errors import KgdistError
from kgdist.records import Citation, Conversation, Fact, Reply
from kgdist.serving.responder import Answer, Responder

__all__ = ["Answer", "Citation", "Conversation", "Fact", "KgdistError", "Reply", "Responder"]
