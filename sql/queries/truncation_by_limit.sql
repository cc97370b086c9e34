-- Which max_tokens settings cut answers short?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No request outside a benchmark has a finish reason. It takes a client's trace.
select
    max_tokens,
    count(*) as requests,
    count(*) filter (finish_reason = 'length') as cut_short,
    cut_short / count(*) as cut_rate,
    count(*) filter (finish_reason = 'length' and reasoning_chars > 0 and content_chars = 0) as cut_while_reasoning
from requests
where
    ($server::varchar is null or $server::varchar in (server, deployment))
    and ($since::timestamptz is null or started_at >= $since::timestamptz)
    and ($until::timestamptz is null or started_at < $until::timestamptz)
    and finish_reason is not null and ignores_eos is not true
group by max_tokens
order by cut_short desc, max_tokens
limit 50
