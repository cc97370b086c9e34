-- unknown_incidents: one row for each of $ids that names no incident and no group.
select id
from unnest($ids::varchar[]) as noted (id)
anti join (select unnest([incident_id, group_id]) as id from memory.main.incidents) using (id)
order by id
