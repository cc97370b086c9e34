-- evidence: one row per fact about $incident_id, in the order of telling.
select coalesce(role, 'for') as role, statement, path, line
from evidence
where incident_id = $incident_id and role is distinct from 'known_issue'
order by rank
