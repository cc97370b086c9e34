from llmortem.catalog import CAUSES

__all__ = ["CAUSES"]
