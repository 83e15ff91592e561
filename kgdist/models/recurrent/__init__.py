"""The GRU families, and what they share."""
