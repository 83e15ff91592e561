"""A distributed trainer for conversation models that answer from facts. Notebooks start at `kgdist.api`."""

__version__ = "0.4.0"
