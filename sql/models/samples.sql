-- samples: the staged metric samples around the day, on UTC, each once.
-- Some releases export a metric under its old and its new name. The old one then has no meaning, or it would count twice.
create type series_text as enum (
    select distinct text from (select unnest([name, meaning, labels]) as text from listed_series union all select '')
    where text is not null
);

create table series as
select
    listed.series_id,
    listed.engine_index,
    listed.is_engine,
    listed.detail,
    listed.custom_labels,
    listed.container,
    listed.container_rank,
    listed.is_used and (not listed.is_old_name or renamed.series_id is null) as is_used,
    listed.name::series_text as name,
    listed.labels::series_text as labels,
    (case when not listed.is_old_name or renamed.series_id is null then listed.meaning end)::series_text as meaning
from listed_series as listed
left join (select distinct on (meaning, labels) * from listed_series where not is_old_name) as renamed
    on listed.is_old_name and listed.meaning = renamed.meaning and listed.labels = renamed.labels;

create view placed_samples as
select
    staged.* exclude (segment, written_at),
    on_utc(staged.written_at, placed.shift_us) as sampled_at,
    placed.* exclude (segment, shift_us)
from staged_samples as staged
join placed using (segment);

create view samples as
select * from placed_samples where not is_overlapped
union all
select * from placed_samples
where is_overlapped
qualify row_number() over (partition by server, series_id, sampled_at order by path, line) = 1;
