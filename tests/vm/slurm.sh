# shellcheck shell=bash
# The Slurm part of tests/vm/cluster. Guest 0 has the controller and makes all the calls, as user 1001.

SLURM_PACKAGES=(munge libmunge2 libdbus-1-3 libhwloc15 libnuma1 slurm-wlm-basic-plugins slurm-client slurmctld slurmd)
# Shorter than the suspension, which the job must survive all the same.
PEER_TIMEOUT=20

# slurm_fetch FOLDER, on this machine.
slurm_fetch() (
    cd "$1" || exit
    mkdir slurm
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${SLURM_PACKAGES[@]}"
    for package in "${SLURM_PACKAGES[@]}"; do
        dpkg-deb -x "$package"_*.deb slurm
    done
    head -c 128 /dev/urandom >munge.key
)

slurm_start() {
    local program
    cp -rn "$1"/slurm/usr/{bin,sbin,lib} "$1/slurm/lib" /usr
    for program in /usr/sbin/slurm*-wlm; do
        ln -sf "$program" "${program%-wlm}"
    done
    mkdir -p /etc/{munge,slurm} /run/munge /var/{lib,log}/{munge,slurm}
    install -m 600 "$1/munge.key" /etc/munge
    printf '10.0.0.%s\n' '1 guest0' '2 guest1' >>/etc/hosts
    echo alice:x:1001:1001::/tmp:/bin/sh >>/etc/passwd
    echo alice:x:1001: >>/etc/group
    # As at most sites, a step's processes are tracked, signalled and frozen through its cgroup.
    cat >/etc/slurm/slurm.conf <<END
ClusterName=guests
SlurmctldHost=guest0
ProctrackType=proctrack/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MessageTimeout=60
MailProg=/bin/true
StateSaveLocation=/var/lib/slurm
SlurmctldLogFile=/var/log/slurm/controller.log
SlurmdLogFile=/var/log/slurm/node.log
NodeName=guest[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
    printf '%s\n' CgroupPlugin=cgroup/v2 IgnoreSystemd=yes >/etc/slurm/cgroup.conf
    munged --force
    ((GUEST_INDEX)) || systemctl start slurmctld
    systemctl start slurmd
    meet
    await "both nodes were idle" has '^2 idle$' sinfo -h -o '%D %T'
}

# step_start JOB FIRST_RANK NRANKS SRUN_OPTION...: the recipe of docs/guide/cluster.md. LATE goes to rank.c.
step_start() {
    job_make "$1"
    # shellcheck disable=SC2016
    as 1001 srun --quiet --chdir / --job-name "$1" "${@:4}" ferryctl run -- \
        bash -c 'exec /tmp/rank "$1" $((SLURM_PROCID + $2)) "${@:3}"' - "$GUEST_FOLDER/$1" "$2" "$3" \
        ${LATE:+"$LATE"} >"$GUEST_FOLDER/$1/output$2" 2>&1 &
    ranks+=($!)
}

job_id() {
    squeue -h -o %i --name "$1"
}

# Each node's daemons, as `USER` for the service and `USER step` for one in a step's cgroup.
daemons_are() {
    # shellcheck disable=SC2016
    [[ $(srun --quiet --nodes 2 ps -C ferryd -o user=,cgroup:200= 2>/dev/null |
        awk '{ print $1 ($2 ~ /step_/ ? " step" : "") }' | xargs) == "$1" ]]
}

signals_test() {
    local job=$1-signals id rounds
    step "srun across both guests, with $1 daemons"
    FERRY_PEER_TIMEOUT=$PEER_TIMEOUT step_start "$job" 0 4 --nodes 2 --ntasks-per-node 2
    jobs_go_on "$job"
    id=$(job_id "$job")
    daemons_are "$2" || fail "the daemons are not: $2"
    await "ferryctl showed the job" \
        has '^ +3 +guest1 .* active ' as 1001 srun --jobid "$id" --overlap --nodes 1 --ntasks 1 ferryctl comms

    step "scontrol suspend and resume"
    scontrol suspend "$id"
    pause 10
    job_read "$job"
    local before=$rounds
    pause $PEER_TIMEOUT
    ! job_passed "$job" "$before" || fail "the job ran while it was suspended"
    scontrol resume "$id"
    jobs_go_on "$job"

    step "scancel --signal"
    as 1001 scancel --signal USR1 "$id"
    ranks_wait
}

endings_test() {
    step "A node's tasks end before another's has received their last send"
    job_make "$1-late"
    touch "$GUEST_FOLDER/$1-late/stop"
    LATE=15 step_start "$1-late" 0 2 --nodes 2
    ranks_wait

    step "scancel"
    step_start "$1-cancel" 0 2 --nodes 2
    jobs_go_on "$1-cancel"
    as 1001 scancel "$(job_id "$1-cancel")"
    ! wait "${ranks[0]}" || fail "the cancelled job succeeded"
    ranks=()
}

steps_test() {
    local id
    step "Two steps on one node"
    id=$(as 1001 salloc --no-shell --chdir / --nodes 2 --ntasks-per-node 2 2>&1 | awk '/Granted/ { print $NF }')
    step_start "$1-first" 0 2 --jobid "$id" --overlap --nodes 2 --ntasks-per-node 1
    jobs_go_on "$1-first"
    local first=${ranks[0]}
    ranks=()
    step_start "$1-second" 0 2 --jobid "$id" --overlap --nodes 2 --ntasks-per-node 1
    jobs_go_on "$1-second"
    as 1001 scancel --signal KILL "$id.0"
    ! wait "$first" || fail "the killed step succeeded"
    jobs_go_on "$1-second"
    jobs_finish "$1-second"

    step "One communicator in two steps"
    step_start "$1-joint" 0 3 --jobid "$id" --overlap --nodes 1 --ntasks 1 --nodelist guest0
    step_start "$1-joint" 1 3 --jobid "$id" --overlap --nodes 2 --ntasks-per-node 1
    jobs_go_on "$1-joint"
    jobs_finish "$1-joint"
    scancel "$id"
}

# daemons_test KIND DAEMONS: the second is for daemons_are, while a job runs.
daemons_test() {
    if ((GUEST_INDEX == 0)); then
        signals_test "$@"
        endings_test "$1"
        steps_test "$1"
        touch "$GUEST_FOLDER/$1.done"
    fi
    until [[ -e $GUEST_FOLDER/$1.done || -e $GUEST_FOLDER/failed ]]; do pause 1; done
    meet
}

slurm_test() {
    step "Starting Slurm"
    slurm_start "$1"
    systemctl stop ferryd.socket ferryd.service
    chmod 666 /dev/infiniband/uverbs*
    meet
    daemons_test private 'alice step alice step'
    await "the daemons had ended with their steps" has '^0$' pgrep -cx ferryd
    systemctl start ferryd.socket
    meet
    daemons_test system 'ferry ferry'
    await "the service had no client" has '^clients +0$' ferryctl status
}
