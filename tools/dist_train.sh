#!/usr/bin/env bash
# Trains with torchrun, on one node or on each of several.
#   [NNODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1 PORT=29500] dist_train.sh CONFIG PROCESSES [FLAGS]
set -u
tools=$(dirname "$0")
source "$tools/supervise.sh"
[ $# -ge 2 ] || usage "CONFIG PROCESSES [flags of train.py]"

# To the ranks, not to torchrun: it kills them 30 s after SIGTERM, and dies of SIGUSR1.
forward() { pkill "-$1" -P "$job" || kill -TERM "$job"; }

export OMNI_STOPPED_FILE=$(mktemp -u)
supervise "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" --nproc-per-node "$2" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    "${train[@]}" "$1" --launcher pytorch "${@:3}"
status=$?

# torchrun reports any status of its ranks but 0 as a failure.
if rm "$OMNI_STOPPED_FILE" 2>/dev/null; then
    echo "A signal stopped the run, and nothing has failed. Go on with --resume." >&2
    status=75
fi
exit "$status"
