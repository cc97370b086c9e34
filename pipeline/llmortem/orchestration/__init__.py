"""The Dagster assets, and what starts them. They are built from `stages.py`, and hold none of the work."""
