"""The recording proxy behind `llmortem record`. It writes files that `run` reads, and knows nothing of the lake."""
