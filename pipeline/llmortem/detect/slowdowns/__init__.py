"""Finds slowdowns, by judging each server against its work.

blocks      `signals` and `histograms`, as blocks of 20 s
baseline    what is usual for a deployment, and its speed model
engine      how much slower than its model an engine is, less what bursts may explain
questions   what each block says: is the engine slower, did users wait, did the work change
watch       the one sequential test, and the state that it carries forward
period      a slow period's figures, beside those of the hour before it
causes      names the cause
describe    joins servers' slow stretches into slowdowns, of the types in `found`
stage       runs the search on new data, and stores what it found
"""
