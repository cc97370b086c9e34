"""The operator's questions about an incident: is it the load, which requests, what changed, how much fits."""
