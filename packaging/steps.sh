# shellcheck shell=bash
# What life-cycle and recipes share. They change the system that they run on, so they read this from
# /opt, where only the container of test-deb has it.
trap '((BASH_SUBSHELL)) || { echo "FAILED at line $LINENO: $BASH_COMMAND"; journalctl -u weirlog -n 40; }' ERR

# shellcheck disable=SC2034
config=/etc/weirlog/weirlog.toml
broker=127.0.0.1:9092
produced=0

step() { echo "== $*"; }
unit() { systemctl show --value --property "$1" weirlog; }
has() { grep -F -- "$1" >/dev/null; }
says() { [[ $("${@:2}" 2>&1) == *"$1"* ]]; }
fails_with() {
    local said
    ! said=$("${@:2}" 2>&1) && [[ $said == *"$1"* ]]
}
eventually() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.2
    done
}
as() { runuser -u "$1" -- "${@:2}"; }
logged() { says "$1" journalctl -u weirlog -o cat "${@:2}"; }
# Adds a record, and checks that all so far are there.
keeps_records() {
    ((++produced))
    timeout 60 kcat -P -b $broker -t life <<<$produced
    diff <(seq $produced) <(timeout 60 kcat -C -b $broker -t life -e -q)
}
