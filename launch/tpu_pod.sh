#!/usr/bin/env bash
# Runs lit_jax on all workers of a TPU pod, and restarts it until it has finished. See docs/launch.md.
#   launch/tpu_pod.sh POD ZONE FLAGS...
# CREATE: flags of `gcloud compute tpus tpu-vm create`. With them a missing pod is made, and a preempted one replaced.
set -euo pipefail
fail() { echo "$1" >&2 && exit 1; }
(($# > 2)) || fail "Usage: $0 POD ZONE FLAGS..."
pod=$1 zone=$2 flags=$(printf ' %q' "${@:3}")
id=$(cksum <<<"$flags" | cut -d ' ' -f 1)
read -ra create <<<"${CREATE-}"
host="bash lit_jax_run/launch/host.sh"

tpu() { gcloud compute tpus tpu-vm "$@" --zone="$zone" --quiet; }
everywhere() { tpu ssh "$pod" --worker=all --command="$1"; }
any() { grep -Eq "^lit_jax: ($1)\$" <<<"$report"; }
all() { ! grep '^lit_jax: ' <<<"$report" | grep -Ev "^lit_jax: ($1)\$" >/dev/null; }
give_up() {
    everywhere "$host stop; tail -n 5 lit_jax_run/.launch/pod/log" || true
    fail "$1 The pod is still there, and is charged for."
}

code=$(mktemp) # one copy for all restarts, whatever happens to the checkout meanwhile
trap 'rm -f "$code"' EXIT
tar -czf "$code" -C "$(dirname "$0")/.." --exclude=__pycache__ \
    lit_jax input_pipeline configs launch pyproject.toml setup.py README.md LICENSE
start() {
    tpu scp "$code" "$pod:lit_jax_run.tgz" --worker=all &&
        everywhere "mkdir -p lit_jax_run && tar -xzf lit_jax_run.tgz -C lit_jax_run && $host stop && $host install tpu" &&
        everywhere "$host start $id$flags"
}

started='' starts=0 waits=0
while ((waits++ < ${WAITS:-1440})); do
    state=$(tpu describe "$pod" --format='value(state)') || state=MISSING
    if [[ $state == READY ]]; then
        complete=yes
        report=$(everywhere "$host status 2>/dev/null || echo lit_jax: idle") || complete=''
        if any "running $id"; then started=yes; elif any 'running .*'; then fail "$pod is busy with other flags."; fi
        if [[ $started ]] && any '1|2'; then
            give_up "The run was refused, and a restart would not help."
        elif [[ $started && $complete ]] && all 0; then
            echo "The run has finished. $pod is still there, and is charged for." && exit
        elif [[ $started ]] && all "0|running $id"; then
            [[ ! $complete ]] || waits=0
        elif [[ $started || $complete ]]; then
            ((starts++ <= ${RESTARTS:-20})) || give_up "The run has failed too often."
            echo "Starting the run on $pod."
            if start; then started=yes; else started=''; fi
        fi
    elif [[ $state =~ ^(PREEMPTED|TERMINATED|MISSING)$ ]]; then
        if [[ ${CREATE-} ]]; then
            [[ $state == MISSING ]] || tpu delete "$pod" || true
            if tpu create "$pod" "${create[@]}"; then started='' starts=0; fi # there may be no capacity just now
        elif [[ $state != MISSING || ! $started ]]; then # during a run, MISSING may be a fault of the network
            fail "$pod is $state. Make it, or set CREATE."
        fi
    fi
    sleep "${POLL:-60}"
done
fail "$pod has been out of reach for too long."
