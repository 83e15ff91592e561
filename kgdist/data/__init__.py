"""Readers, tokenizer, shard writer, shard streams and the toy corpus."""
