"""The `bpf` system call, on x86-64."""

import ctypes
import os
import struct

MAP_UPDATE, MAP_DELETE, PROG_LOAD = 2, 3, 5
OBJECT_INFO, RAW_TRACEPOINT_OPEN, MAP_LOOKUP_BATCH, MAP_TAKE_BATCH, LINK_CREATE = 15, 17, 24, 25, 28
KPROBE, RAW_TRACEPOINT = 2, 17
UPROBE_MULTI = 48
_BPF = 321
_LOG_BYTES = 1 << 20

Buffer = ctypes.Array[ctypes.c_char]
_libc = ctypes.CDLL(None, use_errno=True)


class ProbesUnavailableError(Exception):
    """This machine can't run the probes. The message says why, and how to mend it."""


def buffer(content: bytes | int) -> Buffer:
    """Keep it in a variable for as long as the kernel uses its address."""
    if isinstance(content, int):
        return ctypes.create_string_buffer(content)
    return ctypes.create_string_buffer(content, len(content) + 1)


def syscall(number: int, *arguments: int) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(each) for each in (number, *arguments)))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def bpf(command: int, attributes: bytes | Buffer) -> int:
    held = buffer(attributes) if isinstance(attributes, bytes) else attributes
    return syscall(_BPF, command, ctypes.addressof(held), len(held))


def load_code(name: str, code: bytes, kind: int, attach_type: int = 0) -> int:
    """The new program's descriptor. A refusal carries the end of the verifier's log."""
    instructions, licence = buffer(code), buffer(b"GPL")

    def attempt(log: Buffer | None) -> int:
        return bpf(
            PROG_LOAD,
            struct.pack(
                "=IIQQIIQ8x16s4xI",
                kind,
                len(code) // 8,
                ctypes.addressof(instructions),
                ctypes.addressof(licence),
                *((1, len(log), ctypes.addressof(log)) if log else (0, 0, 0)),
                name.encode()[:15],
                attach_type,
            ),
        )

    try:
        return attempt(None)
    except OSError as error:
        log = buffer(_LOG_BYTES)
        try:
            return attempt(log)
        except OSError:
            said = " | ".join(log.value.decode(errors="replace").splitlines()[-4:-1])
            problem = f"the kernel refused {name}: {said or error.strerror}"
            raise ProbesUnavailableError(problem) from None
