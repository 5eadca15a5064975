"""Puts the agent on a board: named by its hash, skipped if present, whole or not at all."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from deploykit.device.fit import probe_hint
from deploykit.device.memory import check_memory, is_on_ram_disk
from deploykit.device.shell.base import Shell
from deploykit.device.shell.facts import collect_facts
from deploykit.errors import DeviceError
from deploykit.support import progress

_CHUNK_BYTES = 2**15
# A model's runner holds its weights, and a small board may have room for only one.
_MOST_KEPT = {"agent": 3, "runner": 3, "self-test": 3, "model": 1}
_BAD_FOLDER, _CANNOT_EXECUTE, _NOT_FOUND, _ILLEGAL_INSTRUCTION = 10, 126, 127, 132

# Whether nobody else can change what is in the folder $1, or put another in its place. One `ls`
# gives its kind, mode and owner, since a link could be swapped in between two tests. A folder that
# the user chose, which ends in /., need only be the user's own.
_IS_PRIVATE = """
    private() { case $1 in */.) [ -O "$1" ]; return;; esac
    set -- "$(ls -ld "${1%/*}/." 2>/dev/null)" $(ls -ldn "$1" 2>/dev/null)
    case $1 in d???????w[x-]*) return 1;; esac
    case $2 in d????-??-?*) [ "$4" = "$(id -u)" ];; *) return 1;; esac; }
"""
# RAM disks come first, to spare the flash. The agent checks its own file, since a board may have no
# tool that hashes.
_FIND = """
    c=$1 n=$2 s=$3 u=deploykit-${USER:-$(id -u)}; shift 3; ulimit -c 0
    for d in "${TMPDIR:-/tmp}" /var/tmp "$HOME/.cache" /dev/shm /run; do d=${c:-$d/$u}
    if private "$d" && [ "$("$@" "$d/$n" --checksum "$d/$n" 2>/dev/null)" = "$s" ]
    then echo "has $d"; exit; fi; echo "try $d"; [ -z "$c" ] || exit 0; done
"""
# It also removes the drafts of dead shells, and all but the newest few programs of its kind.
_UPLOAD = """
    { echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null
    d=$1 n=$2 s=$3 z=$4 m=$5; shift 5; ulimit -c 0; umask 077; mkdir -p "$d" || exit 10
    private "$d" || { echo "it belongs to another user, or others may change it" >&2; exit 10; }
    cd "$d" || exit 10
    for f in *.draft; do kill -0 "${f%.draft}" 2>/dev/null || rm -f "$f"; done
    k=; e=$(ls -t "${n%-*}"-* 2>/dev/null)
    for f in $e; do k=x$k; [ ${#k} -lt "$m" ] || rm -f "$f"; done
    p=./$$.draft; trap 'rm -f "$p"' EXIT; trap 'exit 1' HUP INT PIPE TERM
    cat >"$p" && chmod 700 "$p" || exit 10
    [ "$(wc -c <"$p" 2>/dev/null || echo "$z")" -eq "$z" ] || exit 1
    g=$("$@" "$p" --checksum "$p") || exit; [ "$g" = "$s" ] && mv -f "$p" "$n"
"""


def place_agent(
    shell: Shell, agent: Path, folder: str | None, launcher: Sequence[str], kind: str = "agent"
) -> str:
    """Returns its path on the board. A runner of --aot is placed alike, as another `kind`."""
    content = agent.read_bytes()
    name = f"{kind}-{hashlib.sha256(content).hexdigest()[:16]}"
    checksum = f"{zlib.crc32(content):08x}"
    chosen = _as_argument(folder) if folder else ""
    search = shell.run(_IS_PRIVATE + _FIND, chosen, name, checksum, *launcher)
    found = search.output.decode(errors="replace")
    places = []
    for line in found.splitlines():
        answer, _, place = line.partition(" ")
        if answer == "has":
            return f"{place}/{name}"
        places.append(place)
    refusals = []
    facts = collect_facts(shell)
    for place in places:
        try:
            if is_on_ram_disk(facts.mounts, place):
                check_memory(facts.meminfo, len(content), f"the {kind}", shell.name)
        except DeviceError as error:
            refusals.append(f"\n  {place.removesuffix('/.')}: {error.message}")
            continue
        with progress.step(f"Sending the {kind} to {shell.name}", len(content)) as advance:
            arguments = (place, name, checksum, len(content), _MOST_KEPT[kind], *launcher)
            upload = shell.run(_IS_PRIVATE + _UPLOAD, *arguments, feed=chunks_of(content, advance))
        if upload.status == 0:
            return f"{place}/{name}"
        unusable = upload.status == _CANNOT_EXECUTE and "format" not in upload.errors
        if upload.status != _BAD_FOLDER and not unusable:
            raise _cannot_run(kind, shell.name, upload.status, upload.errors)
        reason = "programs may not run there (noexec)" if unusable else upload.errors
        refusals.append(f"\n  {place.removesuffix('/.')}: {reason}")
    raise DeviceError(
        f"no folder on {shell.name} can hold the {kind} ({len(content):,} bytes):"
        + "".join(refusals),
        "Free some space, or name a writable folder that allows programs with --remote-folder.",
    )


def _as_argument(folder: str) -> str:
    """Spells a folder that the user chose, which may be a link, and may start with a dash."""
    if folder.startswith("/"):
        return f"{folder}/."
    return f"./{folder.removeprefix('~/')}/."


def chunks_of(content: bytes | memoryview, advance: progress.Advance) -> Iterator[memoryview]:
    for start in range(0, len(content), _CHUNK_BYTES):
        chunk = memoryview(content)[start : start + _CHUNK_BYTES]
        yield chunk
        advance(len(chunk))


def _cannot_run(kind: str, board: str, status: int, errors: str) -> DeviceError:
    causes = {
        _ILLEGAL_INSTRUCTION: "SIGILL: the profile asks for instructions that its CPU lacks",
        _NOT_FOUND: "a library or the dynamic loader is missing; zig's static agent needs none",
    }
    cause = causes.get(status, f"status {status}")
    return DeviceError(
        f"the {kind} does not run on {board}: {cause}\n{errors}".strip(),
        probe_hint(board),
    )
