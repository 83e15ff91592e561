"""Documents as facts: a reader for each format, one structure, and one splitter."""
