"""Replies and scores from a trained model, for notebooks and programs.

responder = Responder("runs/copy", facts="facts.jsonl")
responder.reply("What is the phone number of Luna Verde?").text
"""

from kgdist.errors import KgdistError
from kgdist.records import Conversation, Fact, Reply
from kgdist.serving.responder import Answer, Responder

__all__ = ["Answer", "Conversation", "Fact", "KgdistError", "Reply", "Responder"]
