"""Before against after: a rollout, a canary or two benchmark runs."""
