-- runs: one row per server run, with when it served.
from _serving_runs()
order by started_at, server
