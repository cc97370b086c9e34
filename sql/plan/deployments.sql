-- deployments: those that generated tokens in the period, with the extent of that.
select
    deployment,
    min(started_at) as since,
    max(started_at) + interval 10 seconds as until,
    deployment in (select deployment from sources where role is not null and deployment is not null) as is_split
from signals
where started_at >= $since and started_at < $until and output_tokens > 0
group by deployment
order by deployment
