"""How a step is taken under DeepSpeed: one engine for the GRU families, and one for any dense network."""
