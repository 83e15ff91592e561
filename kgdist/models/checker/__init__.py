"""The checker: a cross-encoder that learns whether facts answer a question, and whether they support a reply."""
