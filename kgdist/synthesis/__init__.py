"""Conversations from facts alone, written by a teacher."""
