"""Finds when latency became worse than a baseline, and names the cause, from `signals`. See docs/slowdowns.md."""
