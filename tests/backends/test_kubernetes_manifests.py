"""What pods are given for the parts of a real cluster that the lab does not have."""

import pytest

from roving import UsageError
from roving.backends import DriverSpec, JobSpec, Resources, Settings, Volume
from roving.backends._kubernetes import kueue, limits, manifests, pod_template
from roving.backends._options import KubernetesOptions

pytestmark = pytest.mark.pure

RULES = manifests.Rules(disks=["disk"])


def settings_with(options=None, **shared):
    own = KubernetesOptions(user="1000:20", **options or {})
    return Settings(**{"image": "r.test/app:1", **shared}, options=own)


def driver(settings, rules=RULES, has_claim=False, variables=None):
    facts = ["true"], {"folder": "/persistent/walk", "stash": ""}, b"", {}, variables or {}, {}
    spec = DriverSpec("walk", "1", *facts, Resources(), settings, "")
    parts = {"account": "", "inbox": (), "packages": (), "has_claim": has_claim, "bundle": None}
    return manifests.driver(settings, spec, rules, **parts)


def all_jobs(settings):
    replicas = JobSpec("w", b"", Resources(), role="worker")
    return [
        driver(settings),
        manifests.workers(settings, "w", replicas, 2, {manifests.OWNER: "me"}, rules=RULES),
        manifests.helper(settings, "h", settings.volumes[0], "", RULES),
    ]


def test_autoscalers_leave_every_pod_alone():
    for job in all_jobs(settings_with(volume=("team",))):
        assert job["spec"]["template"]["metadata"]["annotations"] == {
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            "karpenter.sh/do-not-disrupt": "true",
        }


@pytest.mark.parametrize(("claim", "group"), [("team", None), ("disk", 20)])
def test_only_a_disk_is_given_to_the_users_group(claim, group):
    for job in all_jobs(settings_with(volume=(claim,))):
        assert job["spec"]["template"]["spec"]["securityContext"].get("fsGroup") == group


def test_a_runs_own_claim_is_made_writable_without_touching_a_teams():
    settings = settings_with(volume=(str(Volume("team", "/data", read_only=True)),))
    pod = driver(settings, has_claim=True)["spec"]["template"]["spec"]
    claims = [v["persistentVolumeClaim"] for v in pod["volumes"] if "persistentVolumeClaim" in v]
    assert pod["securityContext"]["fsGroup"] == 20
    assert claims == [{"claimName": "team", "readOnly": True}, {"claimName": "walk-1"}]


@pytest.mark.parametrize("asked", [{}, {"fsGroup": 7}])
def test_a_templates_claim_gets_a_group_only_on_request(asked):
    pod = {
        "securityContext": asked,
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "team"}}],
        "containers": [{"volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
    }
    job = driver(settings_with({"pod_template": {"spec": pod}}))
    assert job["spec"]["template"]["spec"]["securityContext"].get("fsGroup") == asked.get("fsGroup")


def test_a_built_image_selects_nodes_that_can_run_it():
    options = {"platform": "linux/arm64"}
    built = driver(settings_with(options, registry="r.test"))["spec"]["template"]["spec"]
    assert built["nodeSelector"] == {"kubernetes.io/arch": "arm64"}
    assert "nodeSelector" not in driver(settings_with(options))["spec"]["template"]["spec"]


def test_a_queue_in_the_template_holds_all_but_helpers():
    template = {"metadata": {"labels": {kueue.LABEL: "team"}}}
    jobs = all_jobs(settings_with({"pod_template": template}, volume=("team",)))
    held = [(kueue.queue_of_job(job), job["spec"].get("suspend")) for job in jobs]
    assert held == [("team", True), ("team", True), ("", None)]


def test_a_driver_is_told_the_rules_and_what_it_holds():
    rules = manifests.Rules({"cpu": limits.Bounds(least=0.5)}, ["disk", "unused"])
    job = driver(settings_with(volume=("disk",)), rules, variables={"ROVING_DRIVER_SIZE": "0 0"})
    env = {
        v["name"]: v.get("value") for v in job["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    assert manifests.Rules.parse(env[manifests.POD_RULES]) == (rules.bounds, ["disk"])
    assert env["ROVING_DRIVER_SIZE"] == "0.5 0"


def test_runs_share_the_parts_of_an_archive_and_no_login():
    files = {"netrc": b"login", "archive-0000": b"wheels"}
    first, second = (manifests.in_secrets(name, files, "archive-") for name in "ab")
    assert [first[name] for name in first.keys() & second.keys()] == [{"archive-0000": b"wheels"}]


@pytest.mark.parametrize(
    ("limit_range", "quota", "cpu", "requested", "limit"),
    [
        ({}, {"requests.cpu": "8"}, None, "100m", None),
        ({}, {"limits.cpu": "8"}, None, "100m", "1000m"),
        ({}, {"limits.cpu": "8"}, 6, "6000m", "6000m"),
        ({"default": "500m"}, {}, 2, "2000m", "2000m"),
        ({"default": "4"}, {}, 2, "2000m", "4000m"),
        ({"default": "4", "maxLimitRequestRatio": "2"}, {}, 1, "1000m", "2000m"),
        ({"default": "4", "maxLimitRequestRatio": "2"}, {}, None, "500m", "1000m"),
        ({"min": "250m"}, {}, None, "250m", None),
    ],
)
def test_cpus_within_a_namespaces_rules(limit_range, quota, cpu, requested, limit):
    item = {"type": "Container"} | {key: {"cpu": value} for key, value in limit_range.items()}
    bounds = limits.bounds_of([{"spec": {"limits": [item]}}], [{"spec": {"hard": quota}}])
    needs = Resources(cpu)
    fitted = limits.fitted(limits.resources(needs), bounds, limits.usual(needs))
    assert (fitted["requests"], fitted["limits"].get("cpu")) == ({"cpu": requested}, limit)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("metadata:\n  annotations:\n    note:\xa0a", "got `str` - at `.*annotations`"),
        ("metadata: {labels: {since: 2024-01-02}}", "got `date`"),
        ("spec:\n  containers:", "got `null` - at `.*containers`"),
        ("spec:\n\tpriority: 1", "line 2.*Indent with spaces"),
        ("spec: {priority: 1}\nspec: {}", "line 2, one table has spec twice"),
    ],
)
def test_a_mistake_in_a_pod_template_is_named(text, said, tmp_path):
    (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(UsageError, match=said):
        pod_template.read(str(tmp_path / "pod.yaml"))


def test_a_mode_in_a_pod_template_is_octal(tmp_path):
    (tmp_path / "pod.yaml").write_text("spec: {volumes: [{secret: {defaultMode: 0400}}]}")
    (volume,) = pod_template.read(str(tmp_path / "pod.yaml"))["spec"]["volumes"]
    assert volume["secret"]["defaultMode"] == 0o400
