import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.mark.skipif(find_spec("ray") is None, reason='needs Ray: pip install "ray[data]"')
def test_ray_workers_score_a_data_set():
    # Ray's sockets are files in this folder, so its path must be short.
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the cloud providers' metadata services where it is, even with usage reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        local = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it to the loopback address.
        }
        start = "import ray, runpy, sys; ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8)"
        command = [sys.executable, "-c", f"{start}; runpy.run_path(sys.argv[1], run_name='__main__')"]
        script = ROOT / "examples" / "score_with_ray.py"
        done = subprocess.run([*command, script], env=os.environ | local, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "scored 1000 rows; they agree with this process's: True" in done.stdout
