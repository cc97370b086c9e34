-- busiest: the rows of `signals` in the twenty times five minutes in which a server had the most requests running.
-- A sample would miss a load test. One that a note excludes from the traffic still shows the speed.
with windows as (
    select server as busy_server, start_of(started_at, 300) as window_at
    from healthy('signals')
    where started_at >= $since
    group by all
    order by sum(running) desc, busy_server, window_at
    limit 20
)

from healthy('signals')
semi join windows on server is not distinct from busy_server and start_of(started_at, 300) = window_at
where started_at >= $since
