# shellcheck shell=bash
# For the checks that install the package in guests with systemd, and run jobs of rank.c there.

# On this machine.

# Sets `files` to a new folder that guests can read.
guest_files_make() {
    if [[ ! -x /lib/systemd/systemd ]]; then
        echo "Skipped the guests: systemd is missing"
        exit
    fi
    mkdir -p "$BUILD/guest"
    files=$(mktemp -d "$(realpath "$BUILD")/guest/files.XXXXXX")
    trap 'rm -rf "$files"' EXIT
}

# Takes the arguments of tests/vm/run, and succeeds where that cannot run guests.
guests_run() {
    local status=0
    tests/vm/run --systemd "$@" || status=$?
    return $((status == 77 ? 0 : status))
}

# In a guest. A job has a folder under GUEST_FOLDER, and its ranks run /tmp/rank.

guest_enter() {
    [[ -e /run/guest/command ]] || die "--in-guest installs the package, so only a guest may"
    export FERRY_BACKEND=host
    chmod 755 "$GUEST_FOLDER"
    ranks=()
    # All that dpkg need know of is this package.
    : >/var/lib/dpkg/status
    # For pause().
    exec {silent}<> <(:)
}

step() {
    echo "[$SECONDS s] $*"
}

fail() {
    echo "Failed: $*"
    touch "$GUEST_FOLDER/failed"
    grep -sv 'rounds were right' "$GUEST_FOLDER"/*/output* /tmp/ferry-*/*.log | tail -n 20 || true
    journalctl --no-pager -n 20 -u ferryd.service -u ferryd.socket
    exit 1
}

# Unlike sleep(1), it starts no process, which is slow on an emulated CPU.
pause() {
    read -rt "$1" -u "$silent" || true
}

# await WHAT COMMAND...
await() {
    local deadline=$((SECONDS + 240))
    until "${@:2}"; do
        [[ ! -e $GUEST_FOLDER/failed ]] || fail "so did the other guest"
        ((SECONDS < deadline)) || fail "timed out waiting until $1"
        pause 0.5
    done
}

# has PATTERN COMMAND...: whether the command prints a line that matches.
has() {
    grep -qE "$1" <<<"$("${@:2}" 2>&1)"
}

as() {
    setpriv --reuid "$1" --regid "$1" --clear-groups "${@:2}"
}

package_install() {
    dpkg --force-depends --no-triggers -i "$1" >/tmp/dpkg.log 2>&1 || fail "dpkg: $(</tmp/dpkg.log)"
}

daemon_pid() {
    systemctl show --value -p MainPID ferryd.service
}

job_make() {
    mkdir -p "$GUEST_FOLDER/$1"
    chmod 777 "$GUEST_FOLDER/$1"
}

# rank_start UID JOB RANK NRANKS [WRAPPER...]
rank_start() {
    as "$1" "${@:5}" /tmp/rank "$GUEST_FOLDER/$2" "$3" "$4" >"$GUEST_FOLDER/$2/output$3" 2>&1 &
    ranks+=($!)
}

# Sets `rounds`. A slow or suspended job may warn that it waits, and anything else that a rank prints is its end.
job_read() {
    local output line
    for output in "$GUEST_FOLDER/$1"/output*; do
        [[ ! -s $output ]] || while read -r line; do
            [[ $line =~ is\ still\ waiting|is\ stalled:|The\ job\ waits ]] || fail "job $1 ended: $line"
        done <"$output"
    done
    rounds=0
    [[ ! -e $GUEST_FOLDER/$1/rounds ]] || read -r rounds <"$GUEST_FOLDER/$1/rounds" || true
}

# job_passed JOB ROUNDS
job_passed() {
    job_read "$1"
    ((rounds > $2))
}

# jobs_go_on JOB...: each gets through enough rounds to make a communicator.
jobs_go_on() {
    local name
    local -A from
    for name; do
        job_read "$name"
        from[$name]=$rounds
    done
    for name; do
        await "job $name went on" job_passed "$name" $((from[$name] + 4))
    done
}

# Waits for all that this guest has added to `ranks`.
ranks_wait() {
    local rank
    for rank in "${ranks[@]}"; do
        wait "$rank" || fail "a rank failed"
    done
    ranks=()
}

# jobs_finish JOB...
jobs_finish() {
    local name
    for name; do
        touch "$GUEST_FOLDER/$name/stop"
    done
    ranks_wait
}
