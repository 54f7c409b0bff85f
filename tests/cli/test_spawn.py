"""Starting and stopping the demo's processes."""

import os
import sys

import pytest

from jaxce._cli import processes

# Process 0 would run for ten minutes; process 1 fails once 0 has started.
SCRIPT = """
import os, pathlib, sys, time
note = pathlib.Path(sys.argv[1])
if sys.argv[-1] == "--process-id=0":
    note.write_text(str(os.getpid()))
    time.sleep(600)
while not (note.exists() and note.read_text()):
    time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("ending", "fate"),
    [("sys.exit(3)", "exited with status 3"), ("os.kill(os.getpid(), 9)", "got signal 9")],
)
def test_if_one_process_dies_the_rest_stop(tmp_path, ending, fate):
    note = tmp_path / "pid"
    with pytest.raises(ChildProcessError, match=f"process 1 {fate}"):
        processes.spawn([sys.executable, "-c", SCRIPT + ending, str(note)], 2)
    with pytest.raises(ProcessLookupError):
        os.kill(int(note.read_text()), 0)
