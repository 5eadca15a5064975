"""Translates the target strings of old TVM tutorials, such as `llvm -mcpu=broadwell`."""

import re

from deploykit.errors import InputError


def refuse_target_string(text: object, where: str = "") -> None:
    if not isinstance(text, str) or not re.match(r"\s*llvm(\s+-|\s*$)", text):
        return
    options = dict(re.findall(r"-+([\w-]+)=\s*['\"]?([^\s'\"]+)", text))
    triple = options.get("mtriple") or options.get("target")
    if triple:
        # A bare-metal or short triple from a tutorial meant Linux all the same.
        triple = re.sub(r"^(\w+)-(?:none-)?(eabi\w*)$", r"\1-linux-gnu\2", triple)
    lines = [f"triple: {triple or 'x86_64-linux-gnu'}"] if options else ["extends: host"]
    lines += [f"cpu: {options['mcpu']}"] if "mcpu" in options else []
    lines += [f"features: [{options['mattr'].replace(',', ', ')}]"] if "mattr" in options else []
    raise InputError(
        f"{where}'{text.strip()}' is a TVM target string, and deploykit takes profiles",
        "Put these lines in a file such as board.yaml, and pass --profile board.yaml:\n"
        + "\n".join(f"  {line}" for line in lines),
    )
