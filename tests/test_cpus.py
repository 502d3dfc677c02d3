import os

import pytest

import roving
from roving import _cpus

pytestmark = pytest.mark.pure


def quotas(folder, cgroup, mount, files):
    (folder / "cgroup").write_text(cgroup)
    (folder / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n{mount}\n")
    for name, text in files.items():
        (path := folder / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return list(_cpus.cgroup_quotas(str(folder)))


def test_version_2_counts_the_limits_above_too_and_rounds_up(tmp_path):
    mount = f"30 1 0:26 / {tmp_path}/fs rw shared:4 - cgroup2 cgroup2 rw"
    files = {
        "pod/cpu.max": "250000 100000\n",
        "pod/app/cpu.max": "max 100000\n",
        "other/cpu.max": "100000 100000\n",
    }
    assert quotas(tmp_path, "0::/pod/app\n", mount, files) == [3]


def test_version_1_inside_a_container_that_sees_only_its_own_group(tmp_path):
    mount = f"31 1 0:27 /docker/abc {tmp_path}/fs ro - cgroup cgroup rw,cpu,cpuacct"
    files = {"cpu.cfs_quota_us": "50000\n", "cpu.cfs_period_us": "100000\n"}
    assert quotas(tmp_path, "5:cpuset:/x\n4:cpu,cpuacct:/docker/abc\n", mount, files) == [1]


def test_no_quota_and_no_cgroups_are_no_limit(tmp_path):
    assert list(_cpus.cgroup_quotas(str(tmp_path))) == []
    mount = f"31 1 0:27 / {tmp_path}/fs rw - cgroup cgroup rw,cpu"
    files = {"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}
    assert quotas(tmp_path, "1:cpu:/\n", mount, files) == []


@pytest.mark.parametrize(
    ("affinity", "quota", "environment", "expected"),
    [
        (16, [], {}, 16),
        (16, [8, 4], {}, 4),
        (16, [], {"SLURM_CPUS_ON_NODE": "6"}, 6),
        (16, [], {"SLURM_CPUS_ON_NODE": "6", "SLURM_CPUS_PER_TASK": "3"}, 3),
        (2, [8], {"SLURM_CPUS_ON_NODE": "6"}, 2),
        (16, [], {"SLURM_CPUS_PER_TASK": "many"}, 16),
    ],
)
def test_the_least_limit_wins(monkeypatch, affinity, quota, environment, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity), raising=False)
    monkeypatch.setattr(_cpus, "cgroup_quotas", lambda: quota)
    monkeypatch.setattr(os, "environ", environment)
    assert roving.cpu_count() == expected


def test_a_users_openmp_setting_is_not_undone_by_a_librarys_own_variable():
    assert _cpus.cap_threads({"OMP_NUM_THREADS": "4"}, 1) == {"OMP_NUM_THREADS": "4"}
    assert _cpus.cap_threads({}, 2)["OPENBLAS_NUM_THREADS"] == "2"
