"""Finds the settings that are worth changing on servers that need have no incident."""
