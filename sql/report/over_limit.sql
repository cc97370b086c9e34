-- over_limit: one row per measure, deployment and period, with the requests that histograms show to have passed its objective.
-- Those in the bucket that holds the limit may have: the estimate spreads them evenly over it.
with limited as (
    select *, if(measure = 'ttft', _limit_s('ttft', deployment), _limit_s('latency', deployment)) as limit_s
    from timings
    where source = 'histograms'
)

select
    measure,
    deployment,
    step >= 0 as is_current,
    sum(requests) as timed,
    sum(if(low_s >= limit_s, requests, 0)) as fewest,
    sum(if(high_s > limit_s, requests, 0)) as most,
    sum(requests * if(isfinite(high_s), least(1, greatest(0, (high_s - limit_s) / (high_s - low_s))), 1)) as estimate
from limited
where isfinite(limit_s)
group by all
