"""The reliability report: its figures (`build`), its sentences (`summary`) and its tables (`grids`)."""
