#!/usr/bin/env bash
# Start Ray on the job's nodes, and run a distgrow command there. A requeued job resumes its run.
#   sbatch cluster/slurm.sh train /shared/data --out /shared/runs/first
#SBATCH --job-name=distgrow
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@300
set -euo pipefail

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

# The batch script runs on the first node, which is the head.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address="${nodes[0]}:6379"

on() {
  srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" "${@:2}"
}

wait_for_nodes() {
  local check="import ray; ray.init('$address', logging_level=40); exit(len(ray.nodes()) < $1)"
  for _ in $(seq 60); do
    timeout 30 python -c "$check" 2>/dev/null && return
    sleep 2
  done
  echo "Ray did not come up on $1 nodes." >&2
  exit 1
}

on "${nodes[0]}" ray start --head --port=6379 --dashboard-host=127.0.0.1 --block &
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
  on "$node" ray start --address="$address" --block &
done
wait_for_nodes "${#nodes[@]}"

# Five minutes before the time limit, Slurm's SIGTERM becomes a checkpoint.
distgrow "$@" --address "$address" &
command=$!
trap 'kill -TERM "$command"; wait "$command"' TERM
wait "$command"
