"""Answering live conversations."""
