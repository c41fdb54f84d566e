# `integration/run` and `.ci/run` source this file to time their stages, and to run some of them in the background.
# When the script exits, it waits for those, prints every stage's time, and fails if any stage has failed.

stage_dir=$(mktemp -d)
touch "$stage_dir/times"
background_jobs=()

# `stage NAME COMMAND...` runs and times a command. The script stops there if the command fails.
stage() {
  local name=$1 started=$SECONDS status result=ok
  shift
  echo "=== $name"
  # Bash ignores `set -e` inside a command whose status is tested, so the status is read afterwards.
  set +e
  (set -e; "$@")
  status=$?
  set -e
  [ $status = 0 ] || result=FAILED
  printf '=== %-18s %4d s  %s\n' "$name" $((SECONDS - started)) $result | tee -a "$stage_dir/times"
  return $status
}

# `buffered NAME COMMAND...` is a stage whose output is printed in one piece when it ends, so that stages which run
# together stay readable. Its failure does not stop the script, but is counted at the end.
buffered() {
  local log=$stage_dir/$1.log
  echo "=== $1 has started, and logs to $log"
  stage "$@" >"$log" 2>&1 &
  wait $! || touch "$stage_dir/failed"
  flock "$stage_dir/times" cat "$log"
}

# `background COMMAND...` starts a command in a process group of its own, which an interrupt can stop as a whole.
background() {
  set -m
  (set +m; "$@") </dev/null &
  set +m
  background_jobs+=($!)
}

# Waits for the background jobs, and fails if one of them or a buffered stage has failed.
wait_for_background() {
  local job
  for job in "${background_jobs[@]}"; do
    wait "$job" || touch "$stage_dir/failed"
  done
  background_jobs=()
  [ ! -e "$stage_dir/failed" ]
}

interrupt() {
  local job
  for job in "${background_jobs[@]}"; do
    kill -- "-$job" 2>/dev/null || true
  done
  exit 130
}

# After a failure the background jobs still run to their end, since stopping one could leave a package half installed.
finish() {
  local status=$?
  wait_for_background || [ $status != 0 ] || status=1
  printf '\n%s took %d min %d s:\n' "$0" $((SECONDS / 60)) $((SECONDS % 60))
  cat "$stage_dir/times"
  rm -r "$stage_dir"
  exit $status
}

trap interrupt INT TERM HUP
trap finish EXIT
