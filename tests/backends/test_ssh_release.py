"""Who takes SSH hosts down when a run with `--down` never starts. The host is this machine."""

import os
import sys

import pytest

from roving._errors import Unreachable
from roving._runner import gpu_claims
from roving._runs.submission import Submission
from roving._sweeps.submission import SweepSubmission
from roving.backends._ssh.drivers import SshDrivers

pytestmark = [pytest.mark.one_pass, pytest.mark.slow]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has claims on GPUs.")
@pytest.mark.parametrize("is_of_sweep", [False, True])
def test_a_lone_run_does_and_one_of_a_sweep_does_not(is_of_sweep, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "ssh").write_text('#!/bin/sh\nfor last; do :; done\nexec sh -c "$last"\n')
    (tmp_path / "ssh").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu := f"GPU-{os.urandom(4).hex()}")
    released = []
    monkeypatch.setattr(SshDrivers, "_release", lambda self, names: released.append(list(names)))
    options = {"hosts": "here", "job_folder": str(tmp_path / "jobs"), "gpu": 1, "down": True}
    submission = (SweepSubmission if is_of_sweep else Submission)("ssh", options, "run")
    submission.prepare(["true"])
    if is_of_sweep:
        submission = submission.member("run-0", {"n": "0"})
    spec, drivers = submission.spec(["true"]), submission.drivers

    with gpu_claims.claim([gpu], 1)[gpu]:
        drivers.stop(job := drivers.submit(spec))
    assert job.endswith(".queued@here")
    assert released == ([] if is_of_sweep else [["here"]])

    (tmp_path / "ssh").write_text("#!/bin/sh\necho 'Connection timed out' >&2\nexit 255\n")
    with pytest.raises(Unreachable):
        drivers.submit(spec)
    assert released == ([] if is_of_sweep else [["here"]] * 2)
