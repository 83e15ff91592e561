"""The stages chained, with their tables and report."""
