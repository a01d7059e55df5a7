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

# Builds the FUSE disk, and names it in FAULTY_DISK.
need_faulty_disk() {
    export FAULTY_DISK=$PWD/target/faulty_disk
    PATH=$PATH:/usr/sbin need mkfs.ext4:e2fsprogs mount:mount
    [[ -e /usr/include/fuse3/fuse.h ]] || install_packages libfuse3-dev
    mkdir -p target
    cc -std=gnu2x -O2 -Wall -Wextra -Werror -D_FILE_OFFSET_BITS=64 tests/clients/fuse/faulty_disk.c \
        -o "$FAULTY_DISK" -lfuse3 -pthread
}
