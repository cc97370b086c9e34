-- hours: a deployment's rows of replica_hours.
from replica_hours($since, $until, prompt_weight := $prompt_weight, replica_load := $replica_load)
where deployment = $deployment
order by hour_at
