import io
import json
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest

from roving._errors import UsageError
from roving._groups.reading import read
from roving._groups.spec import Group, Role

pytestmark = pytest.mark.pure

YAML = """\
name: words
command: [python, train.py]
roles:
  ps: {memory: 8G}
  worker: {replicas: 3, gpu: 1}
  chief:
"""
TOML = """\
name = "words"
command = "python train.py"

[roles.ps]
memory = "8G"

[roles.worker]
replicas = 3
gpu = 1

[roles.chief]
"""
TABLE = {
    "name": "words",
    "command": ("python", Path("train.py")),
    "roles": {"ps": {"memory": 8192}, "Worker": {"replicas": "3", "gpu": 1}, "chief": None},
}
TRAIN = ["python", "train.py"]
WORDS = Group(
    [Role("chief", TRAIN), Role("worker", TRAIN, 3, gpu=1), Role("ps", TRAIN, memory=8192)],
    ["chief-0"],
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def described(text, file="job.yaml", **given):
    Path(file).write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
    return read(file, given)


def mistakes(text, file="job.yaml", **given):
    with pytest.raises(UsageError) as caught:
        described(text, file, **given)
    return str(caught.value)


def group_of(roles, **top):
    return read({"command": "true", "roles": roles, **top}, {}).group


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("job.yaml", YAML),
        ("job.toml", TOML),
        ("job.json", json.dumps(TABLE, default=str)),
        ("job.txt", TOML),
        ("job.yaml", f"---\n{YAML}---\n".replace("\n", "\r\n").encode("utf-16")),
        ("job.yaml", "x-big: &big {gpu: 1}\n" + YAML.replace("gpu: 1", "<<: *big")),
    ],
    ids=["yaml", "toml", "json", "misnamed", "windows", "anchors"],
)
def test_every_form_gives_the_same_group(file, content):
    assert described(content, file) == (WORDS, {"on": "local", "name": "words"}, [])


def test_a_table_and_standard_input_are_read_too(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(YAML.encode("utf-8-sig"))))
    assert read("-", {}).group == read(TABLE, {}).group == WORDS


def test_words_and_variables_keep_their_spelling():
    text = """\
        roles:
          a:
            command: [go, 1e-3, 010, 1.10, yes, ~, 2024-01-02, 1:30, =]
            env: {RATE: 0.10, DEBUG: on}
    """
    (role,) = described(text).group.roles
    assert role.command == ["go", "1e-3", "010", "1.10", "yes", "~", "2024-01-02", "1:30", "="]
    assert role.env == {"RATE": "0.10", "DEBUG": "on"}
    (role,) = described('[roles.a]\ncommand = ["go", 1e-3, 2, true]', "job.toml").group.roles
    assert role.command == ["go", "1e-3", "2", "true"]


def test_a_line_is_split_as_a_shell_would():
    (role,) = group_of({"a": {"command": "go 'a && b' \\\n  --at '$(RANK)'\n"}}).roles
    assert role.command == ["go", "a && b", "--at", "$(RANK)"]


@pytest.mark.parametrize(
    ("top", "own", "rule", "limit"),
    [
        ({}, {}, "never", 0),
        ({"max-restarts": 5}, {}, "on-failure", 5),
        ({"restart": "OnFailure"}, {}, "on-failure", 3),
        ({"restart": "never"}, {"restart": "if_killed"}, "if-killed", 3),
        ({"restarts": 0}, {"restart": "on-failure"}, "on-failure", 0),
    ],
)
def test_the_rule_and_the_limit_imply_each_other(top, own, rule, limit):
    group = group_of({"a": own}, **top)
    assert (group.roles[0].restart, group.restarts) == (rule, limit)


def test_who_decides_success():
    roles = {"evaluator": {}, "b": {"replicas": 2}, "chief": {"replicas": 0}, "a": {}}
    assert [role.name for role in group_of(roles).roles] == ["b", "a", "evaluator"]
    assert group_of(roles).succeeds_with == ["b-0", "b-1", "a-0"]
    assert group_of(roles, succeeds_with="B").succeeds_with == ["b-0", "b-1"]
    assert group_of(roles, succeeds_with=["b-1", "a"]).succeeds_with == ["b-1", "a-0"]


def test_a_side_role_comes_last_and_decides_nothing():
    group = group_of({"board": {"side": True}, "ps": {"side": False}, "worker": {}})
    sides = [(role.name, role.is_side) for role in group.roles]
    assert sides == [("worker", False), ("ps", False), ("board", True)]
    assert group.succeeds_with == ["worker-0"]


def test_options_are_laid_over_the_file_and_sizes_are_defaults_for_roles():
    text = """\
        on: docker
        command: old
        gpu: 1
        image: app
        time: 1h
        env: {A: file, B: file}
        roles:
          a: {env: {B: role, C: role}}
          b: {gpu: 0, image: other, command: own}
    """
    group, options, _ = described(text, gpu="2", env=["B=given"], command=["new"], time="90")
    a, b = group.roles
    assert (a.gpu, a.image, a.command, a.env) == (2, "app", ["new"], {"C": "role"})
    assert (b.gpu, b.image, b.command) == (0, "other", ["own"])
    assert options == {"on": "docker", "time": 90, "env": ("A=file", "B=given")}


def test_a_file_for_a_cluster_rehearses_on_a_laptop_and_says_what_is_left_out():
    text = """\
        on: slurm
        account: 1234
        image: app.sif
        roles:
          a:
            command: go
            partition: gpu
            volume: /data:/data
            env: {RANK: 3}
    """
    group, options, notices = described(text)
    assert group.roles[0].settings == {"partition": "gpu", "volume": ("/data:/data",)}
    assert (group.roles[0].image, options["account"], len(notices)) == ("app.sif", "1234", 1)
    group, options, notices = described(text, on="local")
    assert (group.roles, options) == ([Role("a", ["go"])], {"on": "local"})
    assert [" ".join(notice.split()[2:4]) for notice in notices] == [
        *("2: account", "3: image", "7: roles.a.partition", "8: roles.a.volume", "9: roles.a.env")
    ]


def test_an_option_that_changes_nothing_is_named():
    notices = read({"roles": {"a": {"command": "go", "cpu": 1}}}, {"cpu": 2, "gpu": 1}).notices
    assert notices == ["cpu has no effect, since every role has its own."]


def test_a_roles_pod_template_is_laid_over_the_runs():
    Path("pod.yaml").write_text("spec: {priorityClassName: low, tolerations: null}")
    top = {"on": "kubernetes", "pod_template": "pod.yaml"}
    (role,) = group_of({"a": {"pod_template": {"spec": {"hostIPC": True}}}}, **top).roles
    spec = {"priorityClassName": "low", "tolerations": None, "hostIPC": True}
    assert role.settings == {"pod_template": {"spec": spec}}


@pytest.mark.parametrize(
    ("file", "text", "lines"),
    [
        ("job.yaml", YAML.replace("8G", "lots").replace("replicas", "replica"), (1, 4, 5)),
        ("job.toml", TOML.replace("8G", "lots").replace("replicas", "replica"), (1, 5, 8)),
        (
            "job.json",
            '{"name": "a", "command": "a", "roles": {\n"ps": {"memory": "lots"},\n'
            '"worker": {\n"replica": 3}}}',
            (1, 2, 4),
        ),
    ],
    ids=["yaml", "toml", "json"],
)
def test_all_mistakes_come_at_once_with_their_place(file, text, lines):
    first, second, third = (f"  {file}, line {line}:" for line in lines)
    assert mistakes(text.replace("name", "nmae"), file, gpu="x").split("\n") == [
        "There are 4 mistakes:",
        "  In the options: gpu is 'x', but must be a whole number, 0 or more, or a fraction "
        "below 1.",
        f"{first} nmae is not a known key. Did you mean 'name'?",
        f"{second} roles.ps.memory is 'lots', but must be a number of MB, or a size "
        'such as "4G".',
        f"{third} roles.worker.replica is not a known key. Did you mean 'replicas'?",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("roles: {a: {time: 1h}}", "roles.a.time is the whole group's"),
        ("roles: {a: {restart: on-failur}}", "Did you mean 'on-failure'?"),
        ("roles: {a: {command: go | tee log}}", "has '|'"),
        ("roles: {a: {command: go $HOME}}", "has '$HOME'"),
        ("roles: {a: {command: go 'x}}", "no closing quotation"),
        ("roles: {a: {command: [python a.py]}}", "Make each word an item"),
        ("roles: {a: {command: [go, a: b]}}", "command[1] is {'a': 'b'}, but must be text"),
        ("roles: {a: {env: [NOT_SET_HERE]}}", "NOT_SET_HERE"),
        ("roles: {a: 3}", "roles.a is 3, but must be a table"),
        ("roles: [a]", "must be a table of roles by name"),
        ("roles: {my role: {}}", "as in 'myrole'"),
        ("roles: {a: {}, A: {}}", "roles.A is a second role"),
        ("roles: {chief: {}, master: {}}", "roles.master is a second chief"),
        ("roles: {chief: {replicas: 2}}", "one chief"),
        ("roles: {a: {replicas: 0}}", "has nothing to run"),
        ("roles: {a: {replicas: 99999999}}", "at most 1024"),
        ("roles: {a: {replicas: 1000}, b: {replicas: 25}}", "1025 replicas in all"),
        ("roles: {ps: {}}", "would never end"),
        ("roles: {worker: {}}\nsucceeds_with: worker-1", "a replica that runs"),
        ("roles: {a: {}}\nrestarts: 1\nmax_restarts: 2", "means the same as restarts"),
        ("roles: {a: {}}\nworker_gpu: 1", "For replicas, give gpu"),
        ("roles: {a: {}}\non: slrum", "Did you mean 'slurm'?"),
        ("roles: {a: {}}\non: kubernetes\nname: Words", "'words'"),
        ("roles: {a: {replicas: !!int [1]}}", "at line 2"),
    ],
)
def test_a_mistake_is_explained_once(text, expected):
    message = mistakes(f"command: go\n{text}")
    assert expected in message
    assert "\n" not in message


def test_messages_read_well_without_a_file():
    with pytest.raises(UsageError) as caught:
        read({"roles": {"worker": {}}}, {"image": "app", "worker_cpu": "1"})
    assert [line.split()[:3] for line in str(caught.value).split("\n")[1:]] == [
        ["worker_cpu", "is", "for"],
        ["image", "cannot", "be"],
        ["roles.worker", "has", "no"],
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("# nothing\n", "job.yaml is empty"),
        ("just words", "must be a table"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not UTF-8 text"),
        (b"\x7fELF\x02\x01\x01\0", "not a text file"),
        ("#" * (1 << 21), "over 1 MB"),
    ],
    ids=["empty", "prose", "picture", "program", "huge"],
)
def test_what_is_no_roles_file(content, expected):
    assert expected in mistakes(content)


@pytest.mark.parametrize("form", ["[{0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}]}}"])
def test_aliases_that_multiply_are_refused_quickly(form):
    levels = (f"x-{n + 1}: &a{n + 1} {form.format(f'*a{n}')}" for n in range(40))
    started = time.process_time()
    assert "far too large" in mistakes("\n".join(["x-0: &a0 {k: v}", *levels, "roles: *a40"]))
    assert time.process_time() - started < 2


@pytest.mark.parametrize("is_a_variable", [False, True])
def test_roles_are_read_for_the_target_of_the_workers(is_a_variable, monkeypatch):
    if is_a_variable:
        monkeypatch.setenv("ROVING_WORKERS_ON", "kubernetes")
    given = {} if is_a_variable else {"workers_on": "kubernetes"}
    group, options, notices = described(YAML, on="local", image="words:1", **given)
    assert {role.image for role in group.roles} == {"words:1"}
    assert (options["on"], notices) == ("local", [])
