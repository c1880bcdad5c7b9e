# shellcheck shell=bash
# Bash completion for ferryctl.

_ferryctl() {
    local word=${COMP_WORDS[COMP_CWORD]} commands command at choices
    commands=$("$1" --help | awk '/^Commands:/ { on = 1; next } !NF { on = 0 } on { print $1 }')
    for ((at = 1; at < COMP_CWORD; at++)); do
        if [[ ${COMP_WORDS[at]} == -- ]]; then
            if declare -F _command_offset >/dev/null; then _command_offset $((at + 1)); fi
            return
        fi
        if [[ -z ${command:-} && $'\n'$commands$'\n' == *$'\n'"${COMP_WORDS[at]}"$'\n'* ]]; then
            command=${COMP_WORDS[at]}
        fi
    done
    case ${COMP_WORDS[COMP_CWORD - 1]}:${command:-} in
    --socket:*) compopt -o default && return ;;
    --pid:* | --comm:* | --timeout:* | --patience:* | --interval:* | --count:*) return ;;
    --as:*) choices="nccl rccl" ;;
    *:) choices="$commands --help --version" ;;
    *:comms) choices="--json --socket --pid --comm --patience" ;;
    *:buffers | *:queues) choices="--json --socket --pid --comm" ;;
    *:top) choices="--json --socket --interval --count" ;;
    *:drain) choices="--socket --timeout" ;;
    *:history) choices="--json" ;;
    *:metrics | *:trace) choices="--socket" ;;
    *:run) choices="--as --" ;;
    *) choices="--json --socket" ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -F _ferryctl ferryctl
