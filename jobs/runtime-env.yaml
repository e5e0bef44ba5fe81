# For `ray job submit` from the repository's root. The cluster's image has distgrow itself.
working_dir: .
excludes: ["/*", "!/.", "!/jobs", "!/benchmarks"]
env_vars:
  PYTHONUNBUFFERED: "1"
  RAY_JOB_STOP_WAIT_TIME_S: "300"  # `ray job stop` then leaves time for a checkpoint
