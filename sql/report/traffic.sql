-- traffic: one row per step and server, with the counts behind the success rates and the objectives.
from traffic
