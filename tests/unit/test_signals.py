import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, time
from deploykit.support.signals import interrupt_on_signals

def press():
    signal.raise_signal(signal.SIGINT)

class Doomed:
    def __del__(self):
        press()

received = interrupt_on_signals()
try:
    {work}
    time.sleep(30)
except KeyboardInterrupt:
    press()
    print("cleaned up after", received[0])
"""


@pytest.mark.parametrize(
    "work",
    ["press()", "Doomed()", "os.register_at_fork(after_in_parent=press); os.fork() or os._exit(0)"],
)
def test_ctrl_c_unwinds_once_even_where_python_drops_exceptions(work):
    words = [sys.executable, "-c", PROGRAM.format(work=work)]
    ended = subprocess.run(words, capture_output=True, text=True, check=True)
    assert (ended.stdout, ended.stderr) == ("cleaned up after 2\n", "")
