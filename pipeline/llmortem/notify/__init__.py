"""Tells people what a batch found: each thing once, through Apprise or Alertmanager."""
