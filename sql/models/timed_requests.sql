-- timed: the requests whose times count. Refusals and errors are left out, since they end early; timeouts stay in.
create view timed as
select
    server,
    deployment,
    epoch(started_at) as start_s,
    least(start_s + latency_s, epoch(day_end()) - 0.001) as end_s,
    latency_s, ttft_s, queue_s, prefill_s, decode_s, prompt_tokens, cached_tokens, completion_tokens, has_client_record
from requests
where is_dated and latency_s between 0 and margin_s() and coalesce(http_status < 400 or http_status in (408, 499, 504, 524), true);
