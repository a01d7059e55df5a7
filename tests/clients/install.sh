# shellcheck shell=bash
# Sourced after need.sh by the scripts that use the Python packages and jars of tests/clients.

suite=$PWD/tests/clients
export CLIENTS_CACHE=$PWD/target/clients
mkdir -p "$CLIENTS_CACHE"

# install_once LIST COMMAND... runs COMMAND unless it has succeeded with this version of LIST.
install_once() {
    local installed=$CLIENTS_CACHE/${1##*/}.installed
    if ! cmp -s "$1" "$installed"; then
        "${@:2}"
        cp "$1" "$installed"
    fi
}

install_jars() {
    need mvn:maven
    rm -rf "$2"
    mvn --batch-mode --quiet --file "$1" dependency:copy-dependencies -DoutputDirectory="$2"
}

# build_java POM DIR puts the jars that POM lists in DIR, and the classes of the sources beside POM.
build_java() {
    local sources=("${1%/*}"/*.java)
    install_once "$1" install_jars "$1" "$2/jars"
    if [[ -e ${sources[0]} ]]; then
        # -path: some jars name others in their manifests that Kafka does not ship.
        javac -Xlint:all,-path -Werror -proc:none -cp "$2/jars/*" -d "$2/classes" "${sources[@]}"
    fi
}

install_venv() {
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    python3 -m venv --clear "$CLIENTS_CACHE/venv"
    "$CLIENTS_CACHE/venv/bin/pip" install --quiet --disable-pip-version-check \
        --requirement "$suite/requirements.txt"
}
