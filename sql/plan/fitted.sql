-- fitted: the rows of `signals` that the speed is fitted on: one in $every of each server's five minutes.
-- A load test that a note excludes from the traffic still shows the speed.
from healthy('signals')
where hash(server, time_bucket(interval 5 minutes, started_at)) % $every = 0
