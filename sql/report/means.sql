-- means: one row per period, per step, and per step and server, with mean times from `signals`.
select
    started_at >= getvariable('since') as is_current,
    step_of(started_at) as step,
    deployment,
    server,
    sum(requests) as requests,
    latency_mean_s(noted_signals) as latency_s,
    time_per_token_s(noted_signals) as token_s
from noted_signals
group by is_current, grouping sets ((), (deployment), (step), (step, deployment, server))
order by step, deployment, server
