# Shared by the launch scripts, which each define `forward SIGNAL`.

# In a checkout, that script finds the package even if it is not installed.
train=("$tools/train.py")
[ -f "${train[0]}" ] || train=(-m mmext_omni.cli.train)

usage() {
    echo "usage: $0 $1" >&2
    exit 2
}

# Runs a launcher as $job, forwards the stop signals, and returns its status.
supervise() {
    set -m  # its own process group, so that a signal to ours reaches it only through us
    "$@" </dev/null &
    job=$!
    set +m
    trap 'forward TERM' TERM
    trap 'forward USR1' USR1
    trap 'kill -INT "$job"' INT
    trap 'kill -HUP "$job"' HUP
    while :; do  # each signal cuts `wait` short
        wait "$job"
        status=$?
        kill -0 "$job" 2>/dev/null || return "$status"
    done
}
