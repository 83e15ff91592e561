"""Beyond the paper: a decoder that attends to the tokens of the context and the facts, and copies them."""
