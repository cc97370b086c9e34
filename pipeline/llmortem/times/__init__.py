"""Times as people type them, and as the stages compare them."""
