# shellcheck shell=bash
# Sourced by the test scripts.

# need COMMAND:PACKAGE... installs the Debian package of each command that is missing.
need() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    if ((${#missing[@]})); then
        install_packages "${missing[@]}"
    fi
}

install_packages() {
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    if ! command -v apt-get >/dev/null; then
        echo "The tests need these programs, as Debian names them; install them first: $*" >&2
        return 1
    fi
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    echo "Installing $*" >&2
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends "$@"
}

need_rust() {
    PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
    if ! command -v cargo >/dev/null; then
        echo "The tests need Rust 1.95 or newer; install it with rustup first." >&2
        return 1
    fi
    need cc:build-essential
}
