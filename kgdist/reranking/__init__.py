"""N-best files, reverse scoring, MERT and reranking."""
