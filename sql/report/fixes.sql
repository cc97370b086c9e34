-- fixes: one row per incident that a rollout followed.
from fixes
