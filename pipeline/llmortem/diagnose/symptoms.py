from llmortem.catalog.symptoms import DEGENERATE, SYMPTOMS

__all__ = ["DEGENERATE", "SYMPTOMS"]
