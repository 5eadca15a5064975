"""Keeps LLVM from overwriting the neighbour of a float16 on s390x with vectors.

Its instruction for that store reaches 4,095 bytes from a register. Further away LLVM takes the one
for a float32, which writes four bytes. So each such address is put in a register of its own.
"""

import itertools
import re

# LLVM can turn a store of an integer that was a float16 back into a store of that.
_STORE = re.compile(r"^(\s*store (?:half|i16|<\d+ x (?:half|i16)>) .*, ptr )(%[\w.]+)", re.M)


def with_half_stores_near(ir: str) -> str:
    if not re.search(r"\bhalf\b", ir):
        return ir
    numbers = itertools.count()

    def hidden(found: re.Match[str]) -> str:
        name = f"%half.place.{next(numbers)}"
        return f'  {name} = call ptr asm "", "=a,0"(ptr {found[2]})\n{found[1]}{name}'

    return _STORE.sub(hidden, ir)
