#!/usr/bin/env bash
# Train on a spot TPU (one host or a pod), and resume on a new TPU after every preemption.
#
#   PROJECT=my-project ZONE=us-west4-a TYPE=v5litepod-8 BUCKET=my-bucket RUN=bart \
#     REPO=https://github.com/YOU/plaintrain examples/spot_tpu.sh --preset bart_base
#
# The arguments go to train.py. The run folder is gs://BUCKET/RUN and the token cache is
# gs://BUCKET/cache. The TPU must be able to clone REPO and to write to the bucket. Every launch
# runs COMMIT, which defaults to the HEAD of REPO when this script starts.
#
# The script deletes its TPU when training finishes or fails. Ctrl-C also deletes the TPU, without
# saving first. Run the script again to resume from the latest checkpoint. Keep the script running,
# for example in tmux: if your machine loses power, the TPU is billed until you delete it.
#
# Tested against stub commands only. It has not been run against Google Cloud.
set -euo pipefail

: "${PROJECT:?set it to your Google Cloud project}" "${ZONE:?set it to a zone with TPUs}"
: "${TYPE:?set it to an accelerator type}" "${REPO:?set it to the git URL of your fork}"
: "${BUCKET:?set it to the name of a bucket}" "${RUN:?set it to a name for the run folder}"
fail() { echo "error: $1" >&2; exit 1; }
case $TYPE in
  v[234]-*) runtime=tpu-ubuntu2204-base ;;
  v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
  v5p-*) runtime=v2-alpha-tpuv5 ;;
  v6e-*) runtime=v2-alpha-tpuv6e ;;
  *) fail "TYPE must be v2-N, v3-N, v4-N, v5litepod-N, v5p-N or v6e-N." ;;
esac
COMMIT=${COMMIT:-$(git ls-remote --exit-code "$REPO" HEAD | awk 'NR == 1 {print $1}')}
bucket=gs://${BUCKET#gs://}
name=plaintrain-$(date +%s)-$RANDOM # A unique name, so that no other TPU can be deleted.

# These two functions run on every host. The lock makes it safe to call start_and_report repeatedly.
install_and_train() {
  rm -rf plaintrain && git clone "$1" plaintrain && cd plaintrain && git checkout "$2" &&
    pip install uv && python3 -m uv venv --python 3.12 --seed &&
    .venv/bin/pip install -e ".[tpu]" &&
    .venv/bin/python -u train.py "${@:3}"
}
start_and_report() {
  (
    if flock -n 9 && [ ! -e ~/train.status ]; then
      install_and_train "$@"
      echo "exit $?" >~/train.status
    fi
  ) </dev/null >>~/train.log 2>&1 9>~/train.lock &
  grep -s exit ~/train.status || echo running
}
arguments=$(printf ' %q' "$REPO" "$COMMIT" "$@" --out "$bucket/$RUN" --cache-dir "$bucket/cache")
poll="$(declare -f install_and_train start_and_report); start_and_report $arguments"

# The rest runs on your machine.
tpu() { gcloud compute tpus tpu-vm "$@" --project="$PROJECT" --zone="$ZONE" --quiet; }
# Unlike `describe`, `list` tells a missing TPU (no output) from a failed request (an error).
tpu_state() { tpu list --filter="labels.launch=$name" --format="value(state)"; }
on_all_hosts() {
  tpu ssh "$name" --worker=all --command="$1" \
    --ssh-flag=-oConnectTimeout=10 --ssh-flag=-oServerAliveInterval=30
}
clean_up() {
  trap '' INT # A second Ctrl-C must not leave the TPU running.
  for _ in 1 2 3 4 5; do
    if tpu delete "$name"; then return 0; fi
    if state=$(tpu_state) && [ -z "$state" ]; then return 0; fi
    sleep 60
  done
  fail "the TPU may still be billed. Delete it with:
    gcloud compute tpus tpu-vm delete $name --project=$PROJECT --zone=$ZONE"
}
check_training() {
  if report=$(on_all_hosts "$poll"); then
    ssh_failures=0
    if [ "$(sort -u <<<"$report")" = "exit 0" ]; then
      echo "Training has finished. The run folder is $bucket/$RUN."
      exit 0
    fi
  elif ((++ssh_failures == 30)); then
    fail "ssh to $name failed 30 times in a row."
  fi
  # A failure can be the first sign of a preemption, so give the TPU's state time to change.
  if [[ $report == *exit\ [1-9]* ]] && ((++failure_reports == 5)); then
    on_all_hosts 'tail -n 30 train.log' || true
    fail "training failed. The end of each host's log is above."
  fi
}

tpu_state >/dev/null # Stop here if the login, the project or the zone is wrong.
trap clean_up EXIT
trap 'exit 130' INT
echo "Running commit $COMMIT on $name."
while true; do
  state=$(tpu_state) || state="unknown"
  echo "$(date +%T) TPU state: ${state:-not created}"
  case $state in
    "")
      ssh_failures=0
      failure_reports=0
      tpu create "$name" --spot --accelerator-type="$TYPE" --version="$runtime" \
        --labels="launch=$name" || echo "Could not create the TPU. Trying again in a minute."
      ;;
    READY) check_training ;;
    PREEMPTED | TERMINATED) tpu delete "$name" || true ;; # A spot TPU cannot be restarted.
  esac
  sleep 60
done
