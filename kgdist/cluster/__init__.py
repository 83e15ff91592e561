"""Launchers, collectives, worker pools and stop signals."""
