# shellcheck shell=bash
# Timed parts, and one background job at a time. Source this under `set -e`.

records=$(mktemp -d)
touch "$records/times"
background_pid=
background_mark=

clock() { printf '%2d:%02d' $(($1 / 60)) $(($1 % 60)); }

# part CMD...: run a program, and note how long it took. A failure fails the run only at its end,
# so that one run shows them all.
part() {
    local start=$SECONDS outcome=
    echo "== $*"
    "$@" || outcome="  FAILED"
    echo "$(clock $((SECONDS - start)))  $background_mark$*$outcome" | tee -a "$records/times"
}

# in_background CMD...: its output is held back, so that it comes whole.
in_background() {
    (
        trap - INT QUIT # A background job would ignore Ctrl-C.
        background_mark="(background) "
        "$@"
    ) </dev/null &>"$records/output" &
    background_pid=$!
}

# Prints the job's output, and fails if the job did.
join_background() {
    local status=0
    [[ -n $background_pid ]] || return 0
    wait "$background_pid" || status=$?
    background_pid=
    cat "$records/output"
    return "$status"
}

# Even after an interruption the job is left to finish: it may be in the middle of apt.
finish() {
    local status=$?
    join_background || status=$?
    if grep -q '  FAILED$' "$records/times"; then status=1; fi
    echo "== Minutes and seconds"
    cat "$records/times"
    echo "$(clock "$SECONDS")  in all"
    rm -r "$records"
    exit "$status"
}
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
