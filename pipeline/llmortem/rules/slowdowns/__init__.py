"""The arithmetic that names the cause of a slowdown. `analysis/slowdowns` finds the periods to ask about."""
