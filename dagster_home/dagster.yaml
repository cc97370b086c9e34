telemetry:
  enabled: false

# The web page would open with a newsletter form.
nux:
  enabled: false

# One run writes to the lake at a time, so the others may as well wait in the queue.
concurrency:
  runs:
    max_concurrent_runs: 1

# Frees the queue from a run whose process was killed.
run_monitoring:
  enabled: true
  max_runtime_seconds: 21600

# One database for all runs. By default each run has a file of its own, which stays when the run is deleted.
event_log_storage:
  module: dagster._core.storage.event_log
  class: ConsolidatedSqliteEventLogStorage
  config:
    base_dir:
      env: DAGSTER_HOME

retention:
  sensor:
    purge_after_days: 7
