"""Text that a person has put together: bug reports, chat messages, terminal sessions, scripts and manifests."""
