"""The paper's model: a GRU encoder and decoder, and a memory network over the facts."""
