"""What an exported header calls a model's inputs and outputs."""

import re
from collections import Counter

from deploykit.compiler.backends.aot.plan import Plan

_LONGEST = 48
# Keywords of C and C++, macros of compilers and of libc, and the other parameters.
_TAKEN = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for
    friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while
    xor xor_eq complex errno i386 imaginary linux math_errhandling mips noreturn pixel powerpc
    stderr stdin stdout unix vector options state workspace
"""


def argument_names(plan: Plan, library: str) -> dict[str, str]:
    """By each port's identifier: the model's own name where C can have it, and else that."""
    ports = [*plan.inputs, *plan.outputs]
    wanted = {p.identifier: "_".join(re.findall(r"[a-z0-9]+", p.name.lower())) for p in ports}
    counts = Counter(wanted.values())
    taken = {*_TAKEN.split(), *wanted, f"{library}_state", f"{library}_options"}
    taken |= {f"{name}_shape" for name in (*wanted, *counts)}

    def is_fit(name: str) -> bool:
        is_word = name[:1].isalpha() and len(name) <= _LONGEST and not name.endswith("_t")
        return is_word and name not in taken and counts[name] == 1

    return {identifier: n if is_fit(n) else identifier for identifier, n in wanted.items()}
