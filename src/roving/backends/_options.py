"""The built-in backends' own settings, each with its type, default and help.

They are apart from the backends, which are slow to import. After a change, run `tools/generate.py`.
"""

import os
import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from roving._config.fields import Flag, PerRole, Rule
from roving._config.schema import FilePath, Seconds, Size, Switch, Text

OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
"""The names that Kubernetes allows for most of its objects."""


def _user(given: object) -> str:
    if not all(part.isdecimal() and int(part) < 2**31 for part in str(given).split(":", 1)):
        raise ValueError(given)
    return str(given)


def _name(given: str) -> str:
    if given and not re.fullmatch(OBJECT_NAME, given):
        raise ValueError(given)
    return given


def _list(given: Any) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _hosts(given: Any) -> list[str]:
    hosts = [host for item in _list(given) for host in str(item).replace(",", " ").split()]
    if any(host.startswith("-") for host in hosts):
        raise ValueError(given)
    return list(dict.fromkeys(hosts))


def _flags(given: Any) -> list[str]:
    """Split each item as a shell would, and keep it in a form that splits the same way again."""
    items = [shlex.split(str(item)) for item in _list(given)]
    if not all(words and words[0].startswith("-") for words in items):
        raise ValueError(given)
    return list(map(shlex.join, items))


def words_of(flags: Iterable[str]) -> list[str]:
    """Turn a setting that is a list of options into a command's arguments."""
    return [word for item in flags for word in shlex.split(item)]


def _word(given: object) -> str:
    """Accept a number as text, since an account or a QOS is often one."""
    return str(given) if type(given) is int else given  # type: ignore[return-value]


def _secret_names(given: Any) -> list[str]:
    names = _list(given)
    if not all(re.fullmatch(rf"{OBJECT_NAME}(:[\w.-]+)?", name) for name in names):
        raise ValueError(given)
    return names


def _amounts(given: Any) -> dict[str, float]:
    amounts = {str(name): float(amount) for name, amount in dict(given).items()}
    if not all(0 < amount < float("inf") for amount in amounts.values()):
        raise ValueError(given)
    return amounts


def _from_home(given: Any) -> str:
    path: str = os.fspath(given)
    return path if path.startswith(("/", "~")) else f"~/{path}"


_PER_ROLE = PerRole()
_OnHosts = Annotated[str, Rule("a path", read=_from_home, accepts="str | os.PathLike[str]")]
_Word = Annotated[str, Rule("text", read=_word, accepts="str | int")]
_Flags = Annotated[tuple[str, ...], Rule('a list of options, as ["--exclusive"]', read=_flags)]
_Name = Annotated[str, Rule("lower-case letters, digits and '-'", read=_name)]
_User = Annotated[str, Rule('numbers, as "1000" or "1000:100"', read=_user, accepts="str | int")]
_Connect = Annotated[Literal["auto", "dial", "forward"], Rule('"auto", "dial" or "forward"')]
_WorkersAs = Annotated[Literal["auto", "array", "steps"], Rule('"auto", "array" or "steps"')]
_Table = Annotated[dict[str, str], Rule("a table of text, or KEY=VALUE,KEY=VALUE")]
_CpuLimit = Annotated[float, Rule("a number above 0", above=0)]
_SecretNames = Annotated[tuple[str, ...], Rule("NAME or NAME:KEY", read=_secret_names)]
_Amounts = Annotated[dict[str, float], Rule('a table of amounts, as {"TPU": 4}', read=_amounts)]
_Tolerations = Annotated[
    tuple[str | dict[str, Any], ...], Rule("a list of KEY[=VALUE][:EFFECT], or of tables")
]


class NoOptions(NamedTuple):
    """The options of a backend that has none."""


class DockerOptions(NamedTuple):
    """The settings of the `docker` backend."""

    user: Annotated[_User, _PER_ROLE] = ""
    """The containers' user, as `UID` or `UID:GID`. By default it is you. With rootless Docker,
    `0` is you."""
    connect: _Connect = "auto"
    """With `dial`, containers call the driver at the network's gateway. With `forward`, the driver
    calls them through the engine, which is slower, but works on a Mac, with a remote engine or
    behind a firewall. `auto` dials if the gateway is this machine."""
    network: Text = "bridge"
    """The network that containers join."""
    docker_host: Text = ""
    """The engine's address. By default it is `DOCKER_HOST`, or the current context's. With
    `ssh://me@host`, Roving runs your own `ssh`, which must need no prompt, and each worker takes
    two connections. A volume is then a folder that both machines must have."""


class KubernetesOptions(NamedTuple):
    """The settings of the `kubernetes` backend."""

    user: Annotated[_User, _PER_ROLE] = ""
    """The pods' user, as `UID` or `UID:GID`. By default it is you. With any but 0, pods meet the
    `restricted` security standard."""
    connect: _Connect = "auto"
    """With `dial`, pods call the driver. With `forward`, it calls them by port-forwarding. `auto`
    dials if the driver is in a pod."""
    context: Text = ""
    """The kubeconfig's context. By default it is the current one."""
    namespace: _Name = ""
    """The namespace of all that Roving makes. By default it is the context's."""
    service_account: Annotated[_Name, _PER_ROLE] = ""
    """The account of all of a run's pods. By default Roving makes an account and a role for the
    run."""
    pull_secrets: Annotated[tuple[str, ...], Rule("a list of names"), _PER_ROLE] = ()
    """The names of Secrets with which to pull images."""
    node_selector: Annotated[_Table, _PER_ROLE] = {}  # noqa: RUF012
    """A table of the labels that a pod's node must have."""
    tolerations: Annotated[_Tolerations, _PER_ROLE] = ()
    """The taints that pods tolerate, each as `KEY[=VALUE][:EFFECT]` or as a table."""
    pod_template: Annotated[
        str | dict[str, Any], Rule("a YAML file's path, or a table"), _PER_ROLE
    ] = ""
    """A YAML file or a table that is laid over every pod. Tables merge, and so do lists of named
    tables. Tolerations are added, `null` removes, and anything else replaces. Set
    `spec.securityContext.fsGroup` there to have one on a shared claim. Autoscalers are told not to
    move pods, since a busy worker with a small request looks idle. To allow moves, set the
    annotations `cluster-autoscaler.kubernetes.io/safe-to-evict` and `karpenter.sh/do-not-disrupt`
    to `null`."""
    platform: Text = ""
    """What images are built for, such as `linux/arm64`. Their pods get only such nodes. By default
    it is the platform of most of the nodes that `node_selector` allows, or `linux/amd64` if you
    may not list nodes."""
    ttl: Seconds = 0
    """How long an ended driver's Job is kept if no one removes it. Its files and its log stay on
    their claim. By default there is no limit, or one of an hour with `--discard`."""
    storage_class: _Name = ""
    """The class of a run's own claim, and of the claim for code of over 12 MB packed, which runs
    share if it gives `ReadWriteMany`. By default it is the cluster's default class. A `volume`
    holds such code instead, in `runs/.roving-code`, which you may empty when no run is going."""
    claim_size: Size = 10_240
    """The size of a run's own claim."""
    queue: Annotated[_Name, Flag("NAME")] = ""
    """The Kueue `LocalQueue` in which jobs wait to be admitted. By default it is the label
    `kueue.x-k8s.io/queue-name` in `pod_template`, or the namespace's default queue. Time in it
    counts towards `start_timeout` only if that is set."""
    cpu_limit: Annotated[_CpuLimit, Flag("N"), _PER_ROLE] = 0
    """The CPU limit of each pod. By default there is none, unless the namespace demands one."""
    secret_from: Annotated[_SecretNames, Flag("NAME[:KEY]"), _PER_ROLE] = ()
    """A Secret of the namespace, as `NAME` or `NAME:KEY`, whose keys become variables of the
    driver, its workers and its replicas."""


class SlurmOptions(NamedTuple):
    """The settings of the `slurm` backend."""

    partition: Annotated[_Word, _PER_ROLE] = ""
    """The partition of the driver and its arrays. With several, as in `main,short`, a job waits for
    any of them. To give workers another, make a second target and use `--workers-on`."""
    queue: Annotated[_Word, _PER_ROLE] = ""
    """Another name for `partition`. It wins if both are set."""
    clusters: _Word = ""
    """The cluster that takes the jobs, as in `sbatch --clusters`. It must share your disk. If you
    give several, or `all`, a run and its workers go to the one where the run would start first. By
    default it is `SLURM_CLUSTERS` or `SBATCH_CLUSTERS`."""
    account: Annotated[_Word, _PER_ROLE] = ""
    """The account that is charged, as in `sbatch --account`."""
    qos: Annotated[_Word, _PER_ROLE] = ""
    """The quality of service, as in `sbatch --qos`."""
    constraint: Annotated[Text, _PER_ROLE] = ""
    """The features that nodes must have, as in `sbatch --constraint`."""
    gpu_type: Annotated[_Word, _PER_ROLE] = ""
    """The type in `--gres=gpu:TYPE:N`."""
    worker_time: Seconds = 0
    """The time limit of a workers' job. By default it is `time`, or else the partition's."""
    setup: Annotated[tuple[str, ...], Rule("a list of shell lines", read=_list), _PER_ROLE] = ()
    """Bash lines that run first in every job. One that fails ends the job, and is shown."""
    sbatch: Annotated[_Flags, _PER_ROLE] = ()
    """Any other options for the driver's job and for arrays of workers. Amounts of CPUs, GPUs,
    memory and time replace Roving's, and are for each job, so on whole nodes set `workers_per_job`
    too. `--signal=USR1@300` leaves the command 300 s to save. `--ntasks` sizes the allocation, and
    the command still runs once. `--exclude`, `--dependency` and other `--gres` add to Roving's.
    It refuses those that it must decide itself: `--array`, `--wrap`, `--wait`, `--test-only`,
    `--export`, `--output`, `--error`, `--requeue` and `--no-requeue`."""
    srun: Annotated[_Flags, _PER_ROLE] = ()
    """Any other options for job steps. They come last, and so win."""
    apptainer: Annotated[_Flags, _PER_ROLE] = ()
    """Further options for `apptainer exec`, which runs the `image`. The command sees the code's
    folders, the one above the working folder, the run folder and each `volume`, but not the
    packages in your home folder."""
    workers_as: _WorkersAs = "auto"
    """Whether workers are a job `array` or `steps` of the driver's allocation."""
    python: Annotated[FilePath, _PER_ROLE] = ""
    """The jobs' interpreter. By default it is the one that is running, or an image's `python3`,
    which for workers must be of the driver's minor version."""
    job_folder: FilePath = ""
    """The folder for scripts' logs and keys, which only you can read. All nodes must share it. By
    default it is `slurm` in `ROVING_HOME`."""


class SshOptions(NamedTuple):
    """The settings of the `ssh` backend."""

    hosts: Annotated[tuple[str, ...], Rule("a list of hosts", read=_hosts), _PER_ROLE] = ()
    """The hosts, by their names as `ssh` takes them. Your `~/.ssh/config`, agent and `known_hosts`
    apply. They may share a home folder. Through a ControlMaster, several workers share each job,
    because sshd allows only ten sessions on one connection by default."""
    ssh_options: _Flags = ()
    """Options for this machine's `ssh`, such as `"-F other-config"`."""
    python: Annotated[FilePath, _PER_ROLE] = ""
    """The interpreter to use on the hosts, or to make the venv from. By default it is the path of
    the one that is running, or else `python3.X` of its version, or else `python3`."""
    environment: _Name = ""
    """The venv's name, to use one that was made for other requirements. By default the name is a
    hash of the requirements."""
    job_folder: _OnHosts = "~/.roving"
    """The folder on each host for venvs and drivers' jobs. A relative path starts at the home
    folder."""


class RayOptions(NamedTuple):
    """The settings of the `ray` backend."""

    address: Text = ""
    """The cluster, as `HOST:6379` or `ray://HOST:10001`. If Roving cannot join in the first form,
    as when another user runs Ray, it tries the second. By default it is `RAY_ADDRESS`, or else
    `auto`. `status`, `scale`, `exec`, `fetch` and `cp` need it as well as `dashboard`."""
    dashboard: Text = ""
    """The address of the Jobs API. By default it is `RAY_API_SERVER_ADDRESS`, or else port 8265 of
    the cluster's host."""
    token_file: FilePath = ""
    """A file that holds the cluster's token. By default Ray's own variables are used."""
    autoscale: Switch = False
    """Wait for a node that does not exist yet. Otherwise a request that no node is large enough for
    is refused."""
    resources: Annotated[_Amounts, _PER_ROLE] = {}  # noqa: RUF012
    """The custom resources that each worker or replica needs, such as `{ TPU = 4 }`. The driver
    does not ask for them."""
    pip: Switch = False
    """Have Ray install the project's requirements and Roving's. It takes only a plain list, so
    export a lock as `requirements.txt`. Write an index's password as `${NAME}`, which the nodes
    must have set. Otherwise the nodes' Python must have the packages, though workers need only
    what your code imports."""
    runtime_env: Annotated[dict[str, Any], Rule("a table"), _PER_ROLE] = {}  # noqa: RUF012
    """A table of anything else for Ray's runtime environment, except `working_dir`."""
    job_folder: _OnHosts = "~/.roving"
    """The folder on each node for drivers' jobs."""
