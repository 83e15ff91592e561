"""Prepared data: examples, shards, streams and the tokenizer."""
