"""The one definition of each figure."""
