-- Do longer prompts fail more often?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No request has a prompt length. It takes a trace with usage, or spans.
select
    (2 ** floor(log2(prompt_tokens)))::bigint as from_tokens,
    from_tokens * 2 - 1 as to_tokens,
    count(*) as requests,
    count(cause) as failed,
    count(cause) / count(*) as failure_rate,
    mode(cause) as top_cause
from requests
where
    ($server::varchar is null or $server::varchar in (server, deployment))
    and ($since::timestamptz is null or started_at >= $since::timestamptz)
    and ($until::timestamptz is null or started_at < $until::timestamptz)
    and prompt_tokens > 0
group by from_tokens
order by from_tokens
