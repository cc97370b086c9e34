-- extent: from the lake's first generated token to its last.
select min(started_at) as since, max(started_at) + interval 10 seconds as until from signals where output_tokens > 0
