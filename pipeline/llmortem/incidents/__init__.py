"""Weighs all findings against each other: what follows from what, what is background, and what is one incident."""
