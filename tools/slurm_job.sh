#!/usr/bin/env bash
# A Slurm job that puts itself back in the queue until training ends. The config needs
# OmniCheckpointHook. Ask for one task a GPU; sbatch's options override those below.
#   [PYTHON=python SRUN_ARGS=] sbatch [OPTIONS] slurm_job.sh CONFIG WORK_DIR [FLAGS]
#SBATCH --cpus-per-task=5
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# sbatch runs a copy of this file, so it can use none of the files beside it.
set -u
if [ $# -lt 2 ] || [ -z "${SLURM_JOB_ID:-}" ]; then
    echo "usage: sbatch [OPTIONS] slurm_job.sh CONFIG WORK_DIR [flags of omni-train]" >&2
    exit 2
fi
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}  # jobs share nodes
# From Slurm 22.05 to 23.11, srun does not take the job's CPUs per task by itself.
options=(--kill-on-bad-exit=1 --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}")
# mmengine picks a GPU by the local rank, so each rank must see all of its node's.
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND
read -r -a options <<<"${options[*]} ${SRUN_ARGS:-}"
export OMNI_STOPPED_FILE=$2/.stopped_$SLURM_JOB_ID
rm -f "$OMNI_STOPPED_FILE"  # a requeued job has the id of one that Slurm may have killed
latest() { cat "$1/last_checkpoint" 2>/dev/null; }
began_from=$(latest "$2")
# The last --resume counts, so a checkpoint among the flags serves only the first start.
[ "${SLURM_RESTART_COUNT:-0}" -gt 0 ] && [ -n "$began_from" ] && set -- "$@" --resume

srun "${options[@]}" "${PYTHON:-python}" -u \
    -m mmext_omni.cli.train "$1" --work-dir "$2" --launcher slurm --resume "${@:3}" &
step=$!
had_notice=false
trap 'had_notice=true; kill -USR1 "$step"' USR1
trap : TERM  # Slurm sends it to the ranks too, which then need time to save
while :; do  # each signal cuts `wait` short
    wait "$step"
    status=$?
    kill -0 "$step" 2>/dev/null || break
done

# The first rank to exit has the others killed, and srun then gives their status.
rm "$OMNI_STOPPED_FILE" 2>/dev/null && status=75
if [ "$status" = 0 ] || { [ "$status" != 75 ] && ! $had_notice; }; then
    exit "$status"
elif [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" != RUNNING ]; then
    exit "$status"  # cancelled, out of time, or requeued by Slurm itself
elif [ "$(latest "$2")" = "$began_from" ]; then
    echo "Not requeued, since this run saved nothing new. Check that the config has" \
        "OmniCheckpointHook, and that the time limit is well above the notice." >&2
    exit "$status"
fi
scontrol requeue "$SLURM_JOB_ID"
