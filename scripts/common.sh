# shellcheck shell=bash
# What the scripts share. They source it from the top of the tree.

BUILD=${BUILD:-build}
export BUILD

BUILD_PACKAGES=(make gcc g++ binutils libc6-dev pkg-config protobuf-c-compiler libprotobuf-c-dev libevent-dev
    libjansson-dev libssl-dev libsystemd-dev libibverbs-dev libfabric-dev)
# shellcheck disable=SC2034
TEST_PACKAGES=("${BUILD_PACKAGES[@]}" libcriterion-dev ibverbs-providers iproute2 cmake dpkg-dev python3)

die() {
    echo "$0: $*" >&2
    exit 2
}

# Installs those of the named Debian or Ubuntu packages that are missing.
packages_install() {
    if ! command -v apt-get >/dev/null; then
        echo "$0: no apt-get here; going on in the hope that you have the equivalents of: $*" >&2
        return
    fi
    local package missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "ask root to run: apt-get install ${missing[*]}"
        as_root=(sudo "${as_root[@]}")
    fi
    echo "Installing ${missing[*]}"
    # One unreachable source fails the update, though the packages may well come from another.
    "${as_root[@]}" apt-get -qq update || true
    "${as_root[@]}" apt-get -qq -y -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}"
}

build() {
    echo "Building in $BUILD"
    make -s -j"$(nproc)" "$@"
}
