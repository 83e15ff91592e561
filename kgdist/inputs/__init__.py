"""Users' files: readers, tables and importers."""
