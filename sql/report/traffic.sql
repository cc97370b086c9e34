-- traffic: one row per step and server, with the counts behind the success rates and the objectives.
with classified as (
    select
        *,
        is_callers_fault as is_client_error,
        cause is not null and not is_client_error as is_failure,
        not is_client_error and (is_examined or (is_failure and has_client_record and not is_status_only)) as is_judged,
        -- An answer that was saved without its status still arrived.
        coalesce(is_http_ok, is_examined) as has_arrived,
        not is_client_error and (is_http_ok is not null or is_examined or (is_failure and has_client_record))
            as has_http_outcome,
        is_timed and not is_client_error as has_time_objective,
        -- Whoever gave up without a first token has waited for one at least that long.
        if(is_failure and has_client_record and not is_examined and not is_status_only, long_without_ttft, 0) as starved,
        (deployment, step >= 0) in (select deployment, is_current from untraced) as is_counted_by_access_log
    from counts
    where exclusion is null
),

from_requests as (
    select
        step,
        server,
        deployment,
        if(is_counted_by_access_log, 0, requests) as requests,
        if(is_client_error and not is_counted_by_access_log, classified.requests, 0) as client_errors,
        if(is_failure, classified.requests, 0) as known_failures,
        if(is_judged, classified.requests, 0) as judged,
        if(is_judged and is_failure, classified.requests, 0) as failed,
        if(is_judged and is_failure and has_arrived, classified.requests, 0) as hidden_failures,
        if(has_http_outcome and not is_counted_by_access_log, classified.requests, 0) as http_requests,
        if(has_http_outcome and not is_counted_by_access_log and not has_arrived, classified.requests, 0)
            as http_failures,
        if(has_time_objective, with_ttft_s + starved, 0) as with_ttft_s,
        if(has_time_objective, over_ttft_s + starved, 0) as over_ttft_s,
        if(has_time_objective, with_latency_s, 0) as with_latency_s,
        if(has_time_objective, over_latency_s, 0) as over_latency_s
    from classified
),

combined as (
    from from_requests
    union all by name
    select step, server, deployment, requests, client_errors, requests - client_errors as http_requests, http_failures
    from access_counts
    where exclusion is null
)

select step, server, deployment, coalesce(sum(columns(* exclude (step, server, deployment))), 0)
from combined
group by step, server, deployment
