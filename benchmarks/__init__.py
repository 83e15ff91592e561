"""Speed and memory. `docs/performance.md` has the commands and the figures."""
