-- last_records: one row per deployment with data in either period, with its last dated record and whether it was stopped.
with stopped as (
    select deployment, bool_and(end_reason is not distinct from 'shutdown') as is_stopped
    from (from server_runs qualify coalesce(ended_at, last_seen_at) >= max(last_seen_at) over (partition by deployment))
    group by deployment
)

select deployment, max(last_at) as last_at, coalesce(any_value(is_stopped), false) as is_stopped
from sources
left join stopped using (deployment)
where deployment is not null and clock_basis is distinct from 'file_date' and first_at < getvariable('until')
group by deployment
having max(last_at) >= getvariable('previous_since')
