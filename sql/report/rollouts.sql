-- rollouts: one row per rollout that began in the period.
select deployment, started_at, ended_at, new_replicas as replicas, changes, verdict, latency_ratio, summary
from rollouts
where started_at >= getvariable('since') and started_at < getvariable('until')
order by started_at, deployment
