"""What a deployment can take, and what a change would do."""
