-- stops: one row per end of a run, with the time for which its server was down.
from _stops()
order by stopped_at, server
