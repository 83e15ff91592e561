"""Beam search, sampling, and the rules on what may be said."""
