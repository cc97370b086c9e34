-- The day's staged request records, on UTC, each with the settings of a request body that another file holds.

-- Equal for a request's file and its response's: 01-request.json and 01-response.json, in/01.json and out/01.json.
create macro pair_name(path) as regexp_replace(
    regexp_replace(lower(path), '(\.[a-z0-9]+)+$', ''),
    '(^|[^a-z])(request|req|input|in|payload|body|prompt|response|resp|res|output|out|result|answer|reply)s?', '\1', 'g'
);

create table bodies as
select staged.* exclude (segment, line, written_at), source, pair_name(path) as pair_name
from staged_request_bodies as staged
join body_files using (segment);

-- An id that several bodies share, as batches that each number their requests from 1 do, needs the files' names too.
create table body_of as
with responses as (
    select
        source,
        file_row,
        pair_name(path::varchar) as pair_name,
        coalesce(custom_id, regexp_replace(request_id, '^(chat)?cmpl-', '')) as body_id,
        count(*) over (partition by source) = 1 as is_alone
    from staged_requests
    join placed using (segment)
    where not is_from_log and exists (from bodies)
),

keyed as (
    select
        *,
        regexp_replace(custom_id, '^(chat)?cmpl-', '') as body_id,
        count(*) over (partition by custom_id) = 1 as is_unique,
        count(*) over (partition by pair_name) = 1 as is_alone
    from bodies
),

matches as (
    select responses.source, file_row, keyed.* exclude (source)
    from responses join keyed on responses.body_id = keyed.body_id and is_unique
    union all
    select responses.source, file_row, keyed.* exclude (source)
    from responses join keyed on responses.body_id = keyed.body_id and responses.pair_name = keyed.pair_name
    union all
    select responses.source, file_row, keyed.* exclude (source)
    from responses join keyed on responses.pair_name = keyed.pair_name and responses.is_alone and keyed.is_alone
)

select source, file_row, min(columns(* exclude (source, file_row, custom_id, pair_name, body_id, is_unique, is_alone)))
from matches
group by source, file_row;

create view single_records as
select
    staged.* exclude (segment, written_at) replace (
        coalesce(staged.model, body.model) as model,
        coalesce(staged.caller, body.caller) as caller,
        coalesce(staged.max_tokens, body.max_tokens) as max_tokens,
        coalesce(staged.temperature, body.temperature) as temperature,
        coalesce(staged.top_p, body.top_p) as top_p,
        coalesce(staged.repetition_penalty, body.repetition_penalty) as repetition_penalty,
        coalesce(staged.presence_penalty, body.presence_penalty) as presence_penalty,
        coalesce(staged.frequency_penalty, body.frequency_penalty) as frequency_penalty,
        coalesce(staged.is_structured, body.is_structured) as is_structured,
        coalesce(staged.ignores_eos, body.ignores_eos) as ignores_eos,
        coalesce(staged.expects_json, body.expects_json) as expects_json,
        coalesce(staged.has_tools, body.has_tools) as has_tools
    ),
    on_utc(staged.written_at, placed.shift_us) as started_at,
    placed.* exclude (segment, shift_us),
    1::bigint as records
from staged_requests as staged
join placed using (segment)
left join body_of as body on body.file_row = staged.file_row;

-- request_merges.sql replaces this where some records describe the same request.
create view placed_records as from single_records;

create view may_share_requests as
select
    (select count(distinct coalesce(recorded_by, '')) > 1 or count(link_id) > 0 from single_records where not is_from_log)
    or exists (select path from placements where kind = 'requests' and is_overlapped group by path having count(distinct source) > 1);

create view record_keys as
select
    source::varchar as source, file_row, path::varchar as path, line, row_in_file, version, recorded_by, link_id,
    parent_link_id, request_id, epoch(started_at) as start_s, latency_s, is_dated, http_status, prompt_tokens,
    completion_tokens, features_version is not null as has_text
from single_records
join (select distinct source::place_name as source, version from placements) using (source)
where not is_from_log;
