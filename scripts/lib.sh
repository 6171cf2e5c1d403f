# shellcheck shell=sh
# Installs the programs that a script needs. Source it from the repository's root.

# need COMMAND DEBIAN_PACKAGE [PACKAGE_ELSEWHERE]
need() {
    # Debian keeps servers in /usr/sbin, which is not on an ordinary user's path.
    case ":$PATH:" in *:/usr/sbin:*) ;; *) PATH="$PATH:/usr/sbin" ;; esac
    has "$1" && return
    echo "$1 is missing; installing it with the system's package manager." >&2
    if ! install_package "$2" "${3:-$2}" >&2 || ! has "$1"; then
        echo "Could not install $1. Install it, then run this again." >&2
        exit 1
    fi
}

need_redis() {
    if [ -z "${MASTERLINE_TEST_SERVER:-}" ]; then
        need redis-server redis-server redis
    elif ! has "$MASTERLINE_TEST_SERVER"; then
        echo "MASTERLINE_TEST_SERVER names no program: $MASTERLINE_TEST_SERVER" >&2
        exit 1
    fi
}

# The TLS library has parts in C, and Rust links with the C compiler.
need_compiler() {
    need cc build-essential gcc
}

has() {
    command -v "$1" >/dev/null 2>&1
}

install_package() {
    if has apt-get; then
        # One unreachable source fails the update, and need not fail the install.
        as_root apt-get update -qq || true
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$1"
    elif has dnf; then
        as_root dnf install -y "$2"
    elif has apk; then
        as_root apk add "$2"
    elif has pacman; then
        as_root pacman -S --noconfirm "$2"
    elif has zypper; then
        as_root zypper --non-interactive install "$2"
    elif has brew; then
        brew install "$2"
    else
        return 1
    fi
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}
