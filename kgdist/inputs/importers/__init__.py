"""The field's corpus formats, turned into kgdist's conversations and facts."""
