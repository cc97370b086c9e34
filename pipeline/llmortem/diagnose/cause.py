from llmortem.catalog import Cause

__all__ = ["Cause"]
