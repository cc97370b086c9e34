-- means: one row per period, per step, and per step and server, with mean times from `signals`.
select
    started_at >= getvariable('since') as is_current,
    step_of(started_at) as step,
    deployment,
    server,
    sum(requests) as requests,
    mean_latency_s(latency_sum_s, latency_count, running, waiting, requests) as latency_s,
    mean_token_s(decoding_s, output_tokens, running) as token_s
from noted_signals
group by is_current, grouping sets ((), (step), (step, deployment, server))
order by step, deployment, server
