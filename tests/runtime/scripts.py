import os
import signal
import subprocess
import sys


def output_of(script, folder, **environment):
    """What a folder's one script prints in a fresh process. If it hangs, it is killed with its children."""
    path = folder / "script.py"
    if not path.exists():  # older versions of Numba drop the cache of a file that is written again
        path.write_text(script)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, path], env=os.environ | environment, process_group=0, **pipes) as process:
        try:
            out, errors = process.communicate(timeout=400)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, errors
    return out.strip()
