"""Perplexity, BLEU, diversity, grounding and human judgements."""
