#!/usr/bin/env bash
# Trains with srun. GPUS_PER_NODE=0 asks for no GPU, and then GPUS counts processes.
#   [GPUS=8 GPUS_PER_NODE=8 CPUS_PER_TASK=5 SRUN_ARGS=] slurm_train.sh PARTITION JOB_NAME CONFIG WORK_DIR [FLAGS]
set -u
tools=$(dirname "$0")
source "$tools/supervise.sh"
[ $# -ge 4 ] || usage "PARTITION JOB_NAME CONFIG WORK_DIR [flags of train.py]"

# Always as SIGUSR1, which srun passes on. On SIGTERM it kills the tasks outright.
forward() { kill -USR1 "$job"; }

tasks=${GPUS:-8}
per_node=${GPUS_PER_NODE:-$((tasks < 8 ? tasks : 8))}
read -r -a options <<<"${SRUN_ARGS:-}"
[ "$per_node" = 0 ] || options+=(--gres "gpu:$per_node" --ntasks-per-node "$per_node")

supervise srun --partition "$1" --job-name "$2" --ntasks "$tasks" \
    --cpus-per-task "${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 ${options[@]+"${options[@]}"} \
    "${PYTHON:-python}" -u "${train[@]}" "$3" --work-dir "$4" --launcher slurm "${@:5}"
