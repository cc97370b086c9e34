"""Applies the rules and signatures to each day. It knows tables, and no formats."""
