"""Every secret here is made up, and is put together as it runs, so that no scanner objects."""

import json
import netrc
import subprocess
import sys
import tarfile
from io import BytesIO

import pytest

from roving._bundle import credentials, dockerfile, recipe
from roving._bundle.bundle import Bundle
from roving._bundle.recipe import for_project
from roving._bundle.snapshot import Snapshot
from roving._config import Settings
from roving._errors import UsageError

FAKE = "MadeUp" * 20
INDEX = f"https://me:{FAKE}@index.invalid/simple"
BARE_INDEX = "https://index.invalid/simple"


def pem(kind, headers=""):
    return f"-----BEGIN {kind}-----\n{headers}{FAKE[:64]}\n-----END {kind}-----\n"


BY_NAME = dict.fromkeys(
    [
        "id_rsa",
        "keys/id_ed25519",
        "kubeconfig",
        "prod.env",
        ".pypirc",
        ".git-credentials",
        ".pgpass",
        "kaggle.json",
        "credentials.json",
        ".streamlit/secrets.toml",
        "client.p12",
    ],
    FAKE,
)
BY_CONTENT = {
    "deploy": pem("OPENSSH PRIVATE KEY"),
    "tls/both.pem": pem("CERTIFICATE") + pem("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\n\n"),
    "saved-on-windows.txt": pem("PRIVATE KEY").replace("\n", "\r\n").encode("utf-16"),
    "project-1234.json": json.dumps({"private_key": pem("PRIVATE KEY")}),
    "staging.yaml": f"clusters: []\ncontexts: []\nusers:\n- user:\n    token: {FAKE}\n",
    "aws.ini": f"[default]\naws_secret_access_key = {FAKE[:40]}\n",
    "keys.csv": f"Access key ID,Secret access key\nA,{FAKE[:40]}\n",
    "registry/config.json": json.dumps({"auths": {"r.invalid": {"auth": FAKE}}}, indent=2),
    "token": f"hf_{FAKE[:34]}\n",
    "setup-keys.sh": f"#!/bin/sh\nexport PROJECT=a\nexport WANDB_API_KEY='{FAKE}'\n",
    "logins": INDEX,
    "auth.toml": f'[http-basic.ours]\nusername = "me"\npassword = "{FAKE}"\n',
}
ORDINARY = {
    "credentials.py": "def load(): ...",
    "env.py": "TOKEN='a-word-of-a-grammar'",
    "secrets/__init__.py": "",
    "lib/kubeconfig/__init__.py": "",
    "maze.env/layout.txt": "",
    "id_rsa.pub": "ssh-rsa AAAA",
    "tests/server.pem": pem("CERTIFICATE"),
    "tests/public.key": pem("PUBLIC KEY"),
    "markers.txt": "-----BEGIN PRIVATE KEY-----\n...\n-----END PRIVATE KEY-----",
    "tokenizer.json": '{"token": "endoftext", "password": 17}',
    "tokens.cfg": "PAD_TOKEN=<|endoftext|>\nHF_TOKEN=${FROM_OUTSIDE}\n",
    "config.yaml": "# as in https://user:password@host\nsite: https://a.invalid:80/@me",
    "corpus.jsonl": json.dumps({"text": "see https://a:quoted@b.invalid"}),
    "poetry.toml": '[http-basic.ours]\nusername = "me"\n[virtualenvs]\nin-project = true\n',
    "job.sh": "export HF_TOKEN=$1\npython train.py",
    "weights.bin": bytes(range(256)),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (root := tmp_path / "project").mkdir()
    monkeypatch.chdir(root)

    def write(files):
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return root

    return write


def in_bundle(**settings):
    with tarfile.open(fileobj=BytesIO(Bundle.make(Settings(**settings), b"").data)) as archive:
        code = (each for each in archive if each.isfile() and each.name.startswith("code/"))
        return {each.name[5:]: archive.extractfile(each).read() for each in code}


def plan(root, **settings):
    return for_project(str(root), Settings(**settings), (), "")


@pytest.fixture
def in_context(tmp_path_factory):
    def fill(root, **settings):
        folder = tmp_path_factory.mktemp("context")
        recipe.fill(folder, str(root), plan(root, **settings).context)
        files = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in files}

    return fill


def test_credentials_stay_and_are_all_listed_while_code_and_data_go(project, in_context):
    wanted = {**ORDINARY, "Dockerfile": "FROM x\nCOPY . id_rsa deploy /app/"}
    root = project(BY_NAME | BY_CONTENT | wanted)
    for sent in (in_bundle(), in_context(root), in_context(root, ship=False)):
        assert sent.keys() == wanted.keys()
    said = str(Snapshot(root, (), 1))
    assert [name for name in BY_NAME | BY_CONTENT if f" {name} (may hold" not in said] == []
    assert {*plan(root, ship=False).context.credentials} == {*BY_NAME, *BY_CONTENT}


def test_a_credential_goes_only_if_it_is_named(project, in_context):
    key = BY_CONTENT["deploy"]
    files = {"data/key": key, "data/rows": "", ".ssh/id_rsa": key, "deploy": key, "id_rsa": key}
    root = project({**files, ".gitignore": "data", "Dockerfile": "FROM x\nCOPY . /app"})
    include = "data", ".ssh", "deploy"
    for sent in (in_bundle(include=include), in_context(root, include=include)):
        assert sent.keys() & files.keys() == {"data/rows", ".ssh/id_rsa", "deploy"}
    assert "data/key (may hold secrets)" in str(Snapshot(root, include, 1))
    assert "data/key" not in str(Snapshot(root, ["data/key", "data"], 1))
    assert plan(root, include=include).digest != plan(root).digest


def test_what_is_said_to_be_left_out_is_in_no_image(project, in_context):
    steps = (
        "FROM x\nCOPY . * /app/\nCOPY dist/*.whl \\\n models private/key /opt/\nCOPY --from=a b /"
    )
    files = ["notes", "b", "videos/a", "dist/a.whl", "dist/log", "models/m", "models/id_rsa"]
    root = project(dict.fromkeys(files, "") | {"private/key": BY_CONTENT["deploy"]})
    project({"Dockerfile": steps})
    before = plan(root).digest
    project({".gitignore": "notes\nb\ndist\nmodels\nprivate", ".rovingignore": "videos"})
    assert in_context(root).keys() & {*files, "private/key"} == {"dist/a.whl", "models/m"}
    left_out, asked_for = str(Snapshot(root, (), 1)).split("Not shipped")
    assert "models" not in left_out
    assert "private/key (may hold secrets)" in left_out
    assert asked_for.endswith(": dist/a.whl, models.")
    assert plan(root).digest != before


def test_an_ignored_wheel_that_is_required_is_said_to_be_in_the_image(project):
    root = project({"requirements.txt": "./a.whl", "a.whl": "", ".gitignore": "*.whl"})
    assert str(Snapshot(root, (), 1)).endswith(
        f"{root}. Not shipped, but named by an image's build: a.whl."
    )


def test_code_large_files_and_ignored_files_are_not_read(project, monkeypatch):
    root = project({"a.py": "", "large": bytes(1 << 20), "ignored": "", ".gitignore": "ignored"})
    for path in root.iterdir():
        path.chmod(0o644)
    read = []
    monkeypatch.setattr(credentials, "_head", lambda path, size: read.append(path) or b"")
    Snapshot(root, (), 2)
    assert read == [str(root / ".gitignore")]


PACKAGE_FILES = {
    "requirements.txt": f"--index-url {INDEX}\nsix\n".encode("utf-16"),
    "deps/base.txt": f"tool @ git+https://{FAKE}@git.invalid/tool.git\n",
    "pyproject.toml": f'[[tool.uv.index]]\nurl = "{INDEX}"\n',
    "pip.conf": f"[global]\nindex-url = {INDEX}\n",
    "Dockerfile": f"FROM x\nCOPY . .\nRUN pip install -i {INDEX} -r requirements.txt\n",
}


def test_files_that_name_packages_go_without_their_logins(project, in_context):
    root = project(PACKAGE_FILES)
    for sent in (in_bundle(), in_context(root), in_context(root, ship=False)):
        assert sent.keys() == PACKAGE_FILES.keys()
        assert FAKE.encode() not in b"".join(sent.values())
        assert sent["requirements.txt"].decode() == f"--index-url {BARE_INDEX}\nsix\n"
    made = plan(root)
    assert FAKE not in made.dockerfile
    assert made.logins.hosts == {"index.invalid": ("me", FAKE), "git.invalid": (FAKE, "")}
    assert "The logins in Dockerfile, deps/base.txt, pip.conf" in str(Snapshot(root, (), 1))
    assert (root / "pip.conf").read_text() == PACKAGE_FILES["pip.conf"]
    for sent in (in_bundle(include=["pip.conf"]), in_context(root, include=["pip.conf"])):
        assert sent["pip.conf"].decode() == PACKAGE_FILES["pip.conf"]


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("-i https://me%40a:{password}@index.invalid/simple", {}),
        ("-i https://me@a:${{PASSWORD}}@index.invalid/simple", {}),
        ("-i ${{PIP_INDEX_URL}}", {}),
        ("six", {"secret": ("PIP_INDEX_URL",)}),
        ("", {"env": ("PIP_INDEX_URL",)}),
    ],
)
def test_a_build_is_lent_the_password(project, monkeypatch, tmp_path, line, settings):
    digests = set()
    for password, meant in [(FAKE, FAKE), ("a%22%20$,%23b", 'a" $,#b')]:
        monkeypatch.setenv("PASSWORD", password)
        monkeypatch.setenv("PIP_INDEX_URL", f"https://me%40a:{password}@index.invalid/simple")
        made = plan(project({"requirements.txt": line.format(password=password)}), **settings)
        written = made.dockerfile + repr(made.files)
        assert (password in written, BARE_INDEX in written) == (False, True)
        assert "--mount=type=secret" in made.dockerfile
        (tmp_path / "netrc").write_text(made.logins.as_netrc())
        assert netrc.netrc(tmp_path / "netrc").hosts == {"index.invalid": ("me@a", "", meant)}
        digests.add(made.digest)
    assert len(digests) == 1


def test_a_build_is_lent_nothing_that_was_not_asked_for(project, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", INDEX)
    monkeypatch.setenv("TOKEN", FAKE)
    lines = "-i https://a.invalid/${TOKEN}\n-f https://me:${UNSET}@b.invalid\ngit+ssh://git@c/d"
    made = plan(project({"requirements.txt": lines}))
    assert json.loads(made.files["plan.json"])["indexes"] == lines.split("\n")[:2]
    assert (made.files["project/roving-requirements.txt"], made.logins.hosts) == (
        b"git+ssh://git@c/d",
        {},
    )
    made = plan(project({"Dockerfile": "FROM x\nRUN get ${PIP_INDEX_URL} https://a:${TOKEN}@b"}))
    assert (made.logins.hosts, "--mount" in made.dockerfile) == ({}, False)


@pytest.mark.parametrize(
    ("start", "token", "end"),
    [
        ("https://dl.cloudsmith.io", f"/{FAKE[:16]}", "/team/repo/python/simple/"),
        ("https://pypi.fury.io", f"/{FAKE[:20]}", "/team/"),
        ("https://conda.invalid", f"/t/me-{'0a1b-' * 7}c", "/channel"),
        ("https://index.invalid", f"/priv/{'0a1b' * 12}", "/team/repo/pypi/simple"),
        ("https://index.invalid/F/feed", "/auth/0a1b0a1b-0a1b-0a1b-0a1b-0a1b0a1b0a1b", "/python/"),
        ("https://index.invalid/api", f"/token/a_{FAKE[:24]}", "/simple"),
        ("https://index.invalid/six.whl?a=b&private_token=", FAKE[:20], "#egg=six"),
        ("https://git.invalid", "", f"/team/auth/{'0a1b' * 10}/six.zip"),
        ("https://index.invalid", "", "/auth/Nightly-Builds-For-CUDA-12/simple"),
        ("https://dl.cloudsmith.io", "", "/public/team/repo/python/simple/"),
        ("https://pypi.fury.io", "", "/a-team-with-a-long-name/-/ver_1/six.whl"),
        ("https://git.invalid", "", f"/t/archive/{'0a1b' * 10}/six.zip"),
    ],
)
def test_a_token_in_a_path_goes_to_the_installer_alone(project, start, token, end):
    line = f"-i {start}{token}{end}\n"
    root = project({"requirements.txt": f"{line}six", "more.txt": line.encode("utf-16")})
    sent = in_bundle()
    assert sent["requirements.txt"].decode() == f"-i {start}{end}\nsix"
    assert sent["more.txt"].decode("utf-8" if token else "utf-16") == f"-i {start}{end}\n"
    assert line.strip().encode() in b"".join(plan(root).files.values())
    assert credentials.hidden(line) == f"-i {start}{token and '/****'}{end}\n"


def test_two_logins_for_one_host_are_refused(project):
    root = project({"requirements.txt": f"-i {INDEX}\n-f {INDEX.replace('me:', 'you:')}"})
    with pytest.raises(UsageError, match=r"two logins for index\.invalid") as refusal:
        plan(root)
    assert FAKE not in str(refusal.value)


def test_only_instructions_are_given_the_secret():
    text = (
        "FROM a \\\n AS b\nrun x \\\n# y\n run z\nRUN <<END\nfrom a import b\nrun c\nEND\nFROM b\n"
    )
    lines = dockerfile.lend(text, {}, True).splitlines()
    assert [line.split()[0] for line in lines if "--mount" in line] == ["run", "RUN"]
    assert [lines[n - 1] for n, line in enumerate(lines) if "ARG" in line] == [" AS b", "FROM b"]


@pytest.mark.parametrize("target", ["local", "docker", "kubernetes", "pods", "slurm", "ssh", "ray"])
def test_a_dry_run_shows_no_password(project, target):
    settings = '[targets.ssh]\nhosts = ["a.invalid"]\n[targets.ray]\npip = true\n'
    settings += '[targets.kubernetes]\nregistry = "r.invalid"\nnamespace = "a"\n'
    settings += '[targets.pods]\nbackend = "kubernetes"\nnamespace = "a"\n'
    line = "" if target == "ray" else f"-i {INDEX}"
    project({"requirements.txt": f"{line}\nsix", "roving.toml": settings})
    words = "run", "--on", target, "--dry-run", "-e", f"PIP_INDEX_URL={INDEX}", "true"
    done = subprocess.run([sys.executable, "-m", "roving", *words], capture_output=True, text=True)
    assert "PIP_INDEX_URL" in done.stdout, done.stderr
    assert FAKE not in done.stdout + done.stderr


@pytest.mark.slow
def test_ray_is_sent_no_login_and_no_list_that_it_would_misread(project):
    def dry_run(files):
        project(files)
        words = "-m", "roving", "run", "--on", "ray", "--option=pip=true", "--dry-run", "true"
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        assert FAKE not in done.stdout + done.stderr
        return done.returncode, done.stdout + " ".join(done.stderr.split())

    status, said = dry_run({"setup.py": "import setuptools"})
    assert (status, "would not honour setup.py" in said) == (2, True)
    status, said = dry_run({"requirements.txt": f"-i {INDEX}\nsix"})
    assert (status, "`-i https://****@index.invalid/simple` has a login" in said) == (2, True)
    status, said = dry_run({"requirements.txt": "-i https://me:${TOKEN}@index.invalid\nsix"})
    assert (status, "me:${TOKEN}@" in said) == (0, True)
    locked = {
        "pyproject.toml": '[project]\nname = "study"\ndependencies = ["six"]',
        "uv.lock": 'version = 1\n[[package]]\nname = "six"\nversion = "1.16.0"',
    }
    status, said = dry_run(locked | {"requirements.txt": "-e ."})
    assert (status, "would not honour uv.lock" in said) == (2, True)
    assert dry_run(locked | {"requirements.txt": "six==1.16.0"})[0] == 0
