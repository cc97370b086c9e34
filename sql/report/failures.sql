-- failures: one row per period, deployment, cause, incident and exclusion.
select
    step >= 0 as is_current, deployment, cause, incident_id, exclusion, sum(requests) as requests, sum(tokens) as tokens,
    bool_and(is_callers_fault) as is_callers_fault
from counts
where cause is not null
group by all
order by all
