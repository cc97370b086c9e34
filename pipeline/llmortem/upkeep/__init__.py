"""Changes to a lake that only a user asks for."""
