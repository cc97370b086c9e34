-- fitted: the rows of `signals` in one in $every of each server's five minutes.
from planned('signals')
where started_at >= $since and hash(server, time_bucket(interval 5 minutes, started_at)) % $every = 0
