"""The agent's ELF loader, given real libraries and damaged ones."""

import io
import os
import random
import struct
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from helpers import compile_library, open_session, processes_marked

from deploykit.device.rpc import RemoteError

# TVM's calling convention: the result is a type index, padding, and a 64-bit value.
ANSWER = """
    struct Any { int type, padding; long long value; };
    extern "C" double cos(double);
    static int table[] = {40, 2};
    int* volatile pointer = table;
    volatile double zero;
    extern "C" int __tvm_ffi_answer(void*, void*, int, Any* result) {
      *result = {1, 0, pointer[0] + pointer[1] * static_cast<int>(cos(zero))};
      return 0;
    }
"""


def load(session, content):
    session.client.call("tvm.rpc.server.upload", "library.so", bytes(content))
    return session.client.call("tvm.rpc.server.load_module", "library.so")


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return {p: compile_library(p, tmp_path_factory.mktemp(p), ANSWER) for p in ("host", "armeb")}


def test_relocates_data_and_calls_libm(profile, libraries):
    with open_session(profile) as session:
        assert session.client.method(load(session, libraries[profile]), "answer")() == 42


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [
        (0, b"MZ", "not an ELF file"),
        (4, b"\2", "its class is 64-bit, but this device's is 32-bit"),
        (5, b"\1", "its byte order is little-endian, but this device's is big-endian"),
        (16, struct.pack(">H", 2), "not a shared library"),
        (18, struct.pack(">H", 8), "its machine is 8, but this device's is 40"),
        (28, struct.pack(">I", 2**32 - 8), "truncated"),
        (36, struct.pack(">I", 0x0500_0200), "ABI flags word is 0x05000000"),
        (36, struct.pack(">I", 0x0580_0400), "ABI flags word is 0x05800400"),
    ],
)
def test_refuses_a_wrong_header_and_carries_on(libraries, offset, value, cause):
    damaged = bytearray(libraries["armeb"])
    damaged[offset : offset + len(value)] = value
    with open_session("armeb") as session:
        with pytest.raises(RemoteError, match=cause):
            load(session, damaged)
        assert session.client.method(load(session, libraries["armeb"]), "answer")() == 42


def test_refuses_every_truncation(profile, libraries):
    library = libraries[profile]
    segments = ELFFile(io.BytesIO(library)).iter_segments("PT_LOAD")
    needed = max(segment["p_offset"] + segment["p_filesz"] for segment in segments)
    with open_session(profile) as session:
        for size in range(0, needed, 13):
            with pytest.raises(RemoteError, match="cannot load library"):
                load(session, library[:size])


def test_survives_damaged_tables(profile, libraries):
    library, seeded, refused = libraries[profile], random.Random(0), 0
    tables_end = ELFFile(io.BytesIO(library)).get_section_by_name(".text")["sh_offset"]
    with open_session(profile) as session:
        for _ in range(300):
            damaged = bytearray(library)
            damaged[seeded.randrange(tables_end)] = seeded.choice([0x7F, 0x80, 0xFF])
            try:
                load(session, damaged)
            except RemoteError as error:
                assert "cannot load library.so" in error.message
                refused += 1
    assert refused > 30


def test_names_all_missing_symbols(profile, tmp_path):
    source = (
        'extern "C" { void frobnicate(); void twiddle(); void f() { frobnicate(); twiddle(); } }'
    )
    library = compile_library(profile, tmp_path, source)
    with open_session(profile) as session, pytest.raises(RemoteError) as refusal:
        load(session, library)
    assert "frobnicate" in refusal.value.message
    assert "twiddle" in refusal.value.message


def test_refuses_a_writable_code_segment(profile, tmp_path):
    library = compile_library(profile, tmp_path, ANSWER, "--omagic")
    with open_session(profile) as session, pytest.raises(RemoteError, match="both writable and"):
        load(session, library)


def test_leaves_no_page_writable_and_executable(libraries, monkeypatch):
    monkeypatch.setenv("MARK", marker := f"loader-{os.getpid()}")

    def rights():
        maps = [Path(f"/proc/{pid}/maps").read_text() for pid in processes_marked(marker)]
        return [line.split()[1] for text in maps for line in text.splitlines()]

    with open_session("host") as session:
        before = rights()
        load(session, libraries["host"])
        after = rights()
    assert after.count("r-xp") == before.count("r-xp") + 1
    assert not [right for right in after if "wx" in right]
