# Sourced by the other scripts. It defines how to set things up, and moves to the checkout's root.
# Everything goes under .venv and .tools, except system packages where it may install those.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
TOOLS="$PWD/.tools"
UNPACKED="$TOOLS/packages"
export PATH="$PWD/.venv/bin:$PATH:/usr/sbin:$TOOLS/uv/bin"
# Python then keeps the bytecode of what it imports. Compiling all that is installed takes a minute.
unset PYTHONDONTWRITEBYTECODE

use_unpacked_packages() {
    [[ -d $UNPACKED ]] || return 0
    export PATH="$PATH:$UNPACKED/usr/bin:$UNPACKED/usr/sbin:$UNPACKED/bin"
    local libraries="lib/$(uname -m)-linux-gnu"
    export LD_LIBRARY_PATH="$UNPACKED/usr/$libraries:$UNPACKED/$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
}

# For a user who is not root and has no sudo.
unpack_packages() {
    local apt=(apt-get -qq -o "Dir::State::Lists=$TOOLS/apt/lists" -o "Dir::Cache=$TOOLS/apt"
        -o Debug::NoLocking=1 -o APT::Update::Post-Invoke::=)
    mkdir -p "$TOOLS"/apt/{lists,archives}/partial "$UNPACKED"
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends "$@"
    for archive in "$TOOLS"/apt/archives/*.deb; do
        dpkg-deb --extract "$archive" "$UNPACKED"
    done
    # A cross libc's linker scripts name its files where they would have been installed.
    find "$UNPACKED" -path '*/usr/*-linux-gnu*/lib/lib*.so' -type f -size -4 \
        -exec sed -i 's|/usr/[^ ]*/lib/||g' {} +
    use_unpacked_packages
}

is_installed() {
    command -v "$1" >/dev/null || compgen -G "/usr/lib/*/$1" >/dev/null ||
        compgen -G "$UNPACKED/usr/lib/*/$1" >/dev/null
}

# Takes pairs of a program or library and its Debian package, and installs what is missing.
need_programs() {
    local pair missing=() as_root=()
    for pair in "$@"; do
        is_installed "${pair%:*}" || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}..." >&2
    if ! command -v apt-get >/dev/null; then
        echo "Install your system's equivalent of these, and try again: ${missing[*]}" >&2
        return 1
    fi
    if ((EUID != 0)); then
        if ! sudo -n true 2>/dev/null; then
            unpack_packages "${missing[@]}"
            return
        fi
        as_root=(sudo)
    fi
    "${as_root[@]}" apt-get -qq update
    if [[ " ${missing[*]} " == *" openssh-server "* ]]; then
        # Installing it would start a server on this machine's port 22.
        unpack_packages openssh-server
        missing=("${missing[@]/#openssh-server/openssh-client}")
    fi
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install --yes --no-install-recommends "${missing[@]}" >/dev/null
}

# A real big-endian userland, for tests to put behind an SSH server.
need_s390x_busybox() {
    [[ -x $TOOLS/s390x/bin/busybox ]] && return
    local apt=(apt-get -qq -o "Dir::State::Lists=$TOOLS/s390x/lists" -o "Dir::Cache=$TOOLS/s390x"
        -o APT::Architecture=s390x -o APT::Architectures=s390x -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$TOOLS"/s390x/{lists,archives}/partial
    "${apt[@]}" update
    (cd "$TOOLS/s390x" && "${apt[@]}" download busybox-static && dpkg-deb --extract busybox*.deb .)
}

# The newest QEMU that Debian has, with its own libraries, from this machine's mirror of Debian.
# Only the system emulators there take plugins, so one of those comes with qemu-armeb.
need_newest_qemu() {
    local root=$TOOLS/newest-qemu
    [[ -d $root ]] && return
    # Its tests are skipped, since the unstable suite is not always whole.
    fetch_newest_qemu "$root.part" && mv "$root.part/root" "$root" ||
        echo "Could not fetch QEMU from Debian's unstable suite." >&2
    rm -rf "$root.part"
}

fetch_newest_qemu() (
    source /etc/os-release
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
        "Release: $VERSION_CODENAME" | sed -n 1p)
    apt=(apt-get -qq -o "Dir::State::Lists=$1/lists" -o Dir::State::Status=/dev/null
        -o "Dir::Cache=$1" -o "Dir::Etc::SourceList=$1/sources.list" -o Dir::Etc::SourceParts=-
        -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1
        -o APT::Update::Post-Invoke::=)
    keys=/usr/share/keyrings/debian-archive-keyring.gpg
    mkdir -p "$1"/{lists,archives}/partial "$1/root" && cd "$1" &&
        echo "deb [signed-by=$keys] $mirror sid main" >sources.list &&
        "${apt[@]}" update &&
        libraries=$("${apt[@]}" install --simulate --no-install-recommends qemu-system-arm |
            awk '/^Inst z?lib/ { print $2 }') &&
        "${apt[@]}" download qemu-user qemu-system-arm $libraries || exit
    for archive in *lib*.deb; do
        dpkg-deb --extract "$archive" root || exit
    done
    # Each program is near the start of a large archive, so tar stops before dpkg-deb has ended.
    set +o pipefail
    dpkg-deb --fsys-tarfile qemu-user_*.deb 2>/dev/null |
        tar x --occurrence -C root ./usr/bin/qemu-armeb &&
        dpkg-deb --fsys-tarfile qemu-system-arm_*.deb 2>/dev/null |
        tar x --occurrence -C root ./usr/bin/qemu-system-arm
)

need_uv() {
    command -v uv >/dev/null && return
    # Debian's Python comes without what a virtual environment needs.
    python3 -c 'import ensurepip' 2>/dev/null || need_programs ensurepip:python3-venv
    python3 -m venv "$TOOLS/uv"
    "$TOOLS/uv/bin/pip" install --quiet --disable-pip-version-check uv
}

# Installs the checkout into .venv, with the extras in $1, such as [dev].
need_deploykit() {
    need_uv
    [[ -x .venv/bin/python ]] || uv venv --quiet .venv
    uv pip install --quiet --python .venv --editable ".${1:-}"
}

use_unpacked_packages
