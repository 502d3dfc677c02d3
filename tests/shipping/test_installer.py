"""Projects as people write them, installed by the real uv from made-up indexes.

The public index has a stranger's package under each name that a project gets elsewhere.
"""

import json
import os
import shutil
import subprocess
import sys

import made_up
import projects
import pytest
from made_up import hash_of, make_wheel, source_tree
from uv import find_uv_bin

from roving._bundle import environment
from roving._bundle.requirements import Requirements, names_needed
from roving._config import Settings
from roving._errors import UsageError

HEAD = '[project]\nname = "study"\nversion = "1"\nrequires-python = ">=3.11"\n'
LOCK = '[[package]]\nname = "a"\nversion = "1"\nsource = {registry = "https://a.invalid"}'
PASSWORD = made_up.password()
SHOW = """
import importlib, json, pkgutil, sysconfig
names = (each.name for each in pkgutil.iter_modules([sysconfig.get_path("purelib")]))
print(json.dumps({name: importlib.import_module(name).MARK for name in names}))
"""


class Project:
    def __init__(self, top, public, private):
        self.top, self.root, self.public, self.private = top, top / "study", public, private
        self.bare = private.replace(f"me:{PASSWORD}@", "")

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        return self

    def uv(self, *words):
        variables = {**os.environ, "UV_DEFAULT_INDEX": self.public, "UV_PYTHON": sys.executable}
        subprocess.run(["uv", "-q", *words], cwd=self.root, env=variables, check=True)

    def plan(self, extras=(), optional=()):
        return environment.for_project(str(self.root), Settings(), extras, optional)

    def install(self, extras=(), optional=(), python=sys.executable, flags=()):
        """The mark of each package that is installed, or the installer's complaint."""
        wanted, folder = self.plan(extras, optional), self.top / "elsewhere"
        assert PASSWORD.encode() not in b"".join(wanted.files.values())
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in {**wanted.files, "netrc": wanted.logins.as_netrc().encode()}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        elsewhere = {k: v for k, v in os.environ.items() if not k.startswith("UV_INDEX_")}
        # Nothing may be read from where it is on the user's machine.
        self.root.rename(away := self.top / "away")
        done = subprocess.run(
            [python, "-I", "installer.py", "--system-site-packages", folder / "venv", *flags],
            cwd=folder,
            env={**elsewhere, "NETRC": str(folder / "netrc")},
            capture_output=True,
            text=True,
        )
        away.rename(self.root)
        if done.returncode:
            return " ".join(done.stderr.split())
        return json.loads(subprocess.check_output([folder / "venv/bin/python", "-Ic", SHOW]))


@pytest.fixture(scope="module")
def poetry_core(tmp_path_factory):
    return made_up.copy_wheel(tmp_path_factory.mktemp("wheel"), "poetry-core")


@pytest.fixture
def project(tmp_path, monkeypatch, poetry_core):
    """Roving needs `base`, and for `rl` it needs `arrays>=2`."""
    public, private = tmp_path / "public", tmp_path / "private"
    for name, version in [("arrays", "1.0"), ("arrays", "2.0"), ("base", "1"), ("plots", "1")]:
        make_wheel(public, name, version)
    make_wheel(public, "solver", "1", ["arrays"])
    shutil.copy(poetry_core, public)
    make_wheel(public, "legacy", "1", ["arrays<2"])
    for name in ("roving", "study", "sim"):
        make_wheel(public, name, "9", mark="a stranger's")
    make_wheel(private, "sim", "1", ["arrays"], mark="private")
    monkeypatch.setattr(
        environment,
        "of_roving",
        lambda extras, pinned: ["base", *(["arrays>=2"] if "rl" in extras else [])],
    )
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/uv").symlink_to(find_uv_bin())
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CACHE", "1")
    with made_up.index(public) as first, made_up.index(private, password=PASSWORD) as second:
        monkeypatch.setenv("PIP_INDEX_URL", first)
        yield Project(tmp_path, first, second)


@pytest.mark.slow
def test_a_pin_binds_rovings_needs_and_a_conflict_is_named(project):
    project.write({"requirements.txt": "--pre\n--use-feature=x\nsolver -C a=b\narrays==1.0\n"})
    assert project.install(optional=["rl"]) == {"arrays": "1.0", "base": "1", "solver": "1"}
    for text in ("arrays==1.0\nroving[rl]", "legacy\nroving[rl]"):
        assert "Roving needs arrays>=2" in project.write({"requirements.txt": text}).install()


@pytest.mark.long
def test_cuda_goes_into_an_image_unless_the_project_has_its_own_kind(project, monkeypatch):
    plugins = [f'jax_cuda{n}_plugin; extra == "cuda{n}"' for n in (12, 13)]
    make_wheel(project.top / "public", "jax", "1", plugins)
    for n in (12, 13):
        make_wheel(project.top / "public", f"jax_cuda{n}_plugin", "1")
    monkeypatch.setattr(environment, "of_roving", lambda *_, **__: ["jax", "jax[cuda12]>=1"])

    def plugins_for(requirements, *flags):
        installed = project.write({"requirements.txt": requirements}).install(flags=flags)
        return installed.keys() - {"base", "jax"}

    assert plugins_for("base", "--image") == {"jax_cuda12_plugin"}
    assert plugins_for("jax_cuda13_plugin", "--image") == {"jax_cuda13_plugin"}
    if not os.path.exists("/dev/nvidiactl"):  # As in a worker's pod, which installs for itself.
        assert plugins_for("base") == set()


def test_neither_roving_nor_the_project_is_asked_of_an_index(project):
    make_wheel(project.root / "wheels", "plugin", "1", ["roving", "study"])
    extras = '[project.optional-dependencies]\nfigures = ["plots"]\nall = ["Study[figures]"]'
    project.write({"pyproject.toml": HEAD + extras, "requirements.txt": "-e .[all]"})
    assert Requirements(str(project.root)).lines == ["plots"]
    project.write({"requirements.txt": "-f wheels\n-e .[all]\nplugin"})
    assert project.install() == {"base": "1", "plots": "1", "plugin": "1"}


@pytest.mark.slow
def test_an_index_that_has_only_the_projects_packages(project):
    make_wheel(project.top / "private", "arrays", "2.1")
    project.write({"requirements.txt": f"--index-url {project.private}\nsim\nroving[rl]"})
    assert project.install() == {"arrays": "2.1", "base": "1", "sim": "private"}


@pytest.mark.long
def test_uv_sources_and_their_lock(project, monkeypatch):
    monkeypatch.setenv("UV_INDEX_OUR_OWN_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_OUR_OWN_PASSWORD", PASSWORD)
    table = f"""{HEAD}dependencies = ["sim", "sibling", "roving"]
        optional-dependencies.figures = ["plots"]
        [tool.uv.sources]
        sim = {{index = "our-own"}}
        sibling = {{path = "../sibling", editable = true}}
        [[tool.uv.index]]
        name = "our-own"
        url = "{project.bare}"
        explicit = true
    """
    project.write({"pyproject.toml": table, **source_tree("../sibling", "sibling", "solver")})
    expected = {"base": "1", "sibling": "built", "sim": "private", "solver": "1"}
    assert project.install() == {**expected, "arrays": "2.0"}

    project.uv("lock", "--upgrade-package", "arrays==1.0")
    project.write({"requirements.txt": "-e .[figures]"})
    assert project.install() == {**expected, "arrays": "1.0", "plots": "1"}
    assert "Roving needs arrays>=2" in project.install(["rl"])
    assert names_needed(str(project.root)) == {"plots": "1", "sim": "1", "sibling": "1"}

    project.write({"pyproject.toml": table.replace('"sim", ', '"sim", "legacy", ')})
    with pytest.raises(UsageError, match=r"it has no legacy\. Run `uv lock`"):
        project.plan()


def commit_sim(project, needs=""):
    project.write(source_tree("../sim", "sim", needs))
    git = ["git", "-C", project.top / "sim", "-c", "user.name=a", "-c", "user.email=a@a.invalid"]
    for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "Change"]:
        subprocess.run([*git, *words], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.mark.long
def test_a_source_in_git(project):
    source = f'{{git = "file://{project.top}/sim", rev = "{commit_sim(project)}"}}'
    table = f'{HEAD}dependencies = ["sim"]\n[tool.uv.sources]\nsim = {source}'
    assert project.write({"pyproject.toml": table}).install() == {"base": "1", "sim": "built"}


@pytest.mark.parametrize("is_locked", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.long
def test_a_member_of_a_workspace(project, is_locked):
    project.root = project.top / "all/study"
    workspace = '[tool.uv.workspace]\nmembers = ["study", "libs/*"]\n'
    workspace += "[tool.uv.sources]\nsim = {workspace = true}"
    project.write({"../pyproject.toml": workspace, **source_tree("../libs/sim", "sim", "arrays")})
    project.write({"pyproject.toml": f'{HEAD}dependencies = ["sim"]'})
    if is_locked:
        project.uv("lock", "--upgrade-package", "arrays==1.0")
    assert project.install() == {
        "arrays": "1.0" if is_locked else "2.0",
        "base": "1",
        "sim": "built",
    }


@pytest.mark.parametrize("lock", ["uv.lock", pytest.param("pylock.toml", marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_lock_is_installed_from_its_addresses_or_by_hash_from_a_mirror(project, lock):
    project.write({"pyproject.toml": f'{HEAD}dependencies = ["solver", "roving"]'})
    shutil.copytree(project.top / "public", project.top / "origin")
    make_wheel(project.top / "public", "solver", "1", ["arrays"], mark="another file")
    with made_up.index(project.top / "origin") as project.public:
        project.uv("lock", "--upgrade-package", "arrays==1.0")
        if lock == "pylock.toml":
            project.uv("export", "--output-file", lock)
            (project.root / "uv.lock").unlink()
        assert project.install() == {"arrays": "1.0", "base": "1", "solver": "1"}
    make_wheel(project.top / "public", "solver", "1", ["arrays"])
    assert project.install() == {"arrays": "1.0", "base": "1", "solver": "1"}


@pytest.mark.long
def test_poetry_with_and_without_its_lock(project):
    table = f"""
        [tool.poetry]
        package-mode = false
        [tool.poetry.dependencies]
        python = "^3.11"
        sim = {{version = "^1", source = "Our Own"}}
        plots = {{version = "*", optional = true}}
        legacy = {{version = "*", python = "<3.9"}}
        [tool.poetry.group.dev.dependencies]
        solver = "~1"
        [[tool.poetry.source]]
        name = "Our Own"
        url = "{project.private}"
        priority = "explicit"
    """.replace("Our Own", "our_own")
    expected = {"base": "1", "sim": "private", "solver": "1"}
    assert project.write({"pyproject.toml": table}).install() == {**expected, "arrays": "2.0"}

    def entry(wheel):
        name, version = wheel.name.split("-")[:2]
        files = f'[{{file = "{wheel.name}", hash = "sha256:{hash_of(wheel)}"}}]'
        return f'[[package]]\nname = "{name}"\nversion = "{version}"\nfiles = {files}\n'

    patterns = "public/arrays-1*", "public/solver*", "private/sim*"
    lock = "".join(entry(next(project.top.glob(pattern))) for pattern in patterns)
    lock += f'[package.source]\ntype = "legacy"\nurl = "{project.bare}"\nreference = "our_own"\n'
    assert project.write({"poetry.lock": lock}).install() == {**expected, "arrays": "1.0"}
    assert "Roving needs arrays>=2" in project.install(["rl"])
    make_wheel(project.top / "public", "solver", "1", mark="another file")
    assert "Hash mismatch for `solver==1`" in project.install()


@pytest.mark.slow
def test_a_lock_that_poetry_wrote(project):
    projects.stock(project.top / "private")
    projects.write("poetry.lock", project.root, project.private)
    project.write({"requirements.txt": "-e .[figures]"})
    assert project.install() == {**projects.MARKS, "base": "1", "plots": "1"}
    assert names_needed(str(project.root))["arrays"] == "1.0"
    table = (project.root / "pyproject.toml").read_text()
    project.write({"pyproject.toml": table.replace("<3.9", ">=3.9")})
    assert "it has no backport. Run `poetry lock`" in project.install()


@pytest.mark.long
def test_poetrys_ranges_and_paths(project):
    inner = make_wheel(project.root / "wheels", "inner", "1")
    table = f"""
        [tool.poetry.dependencies]
        arrays = "^1"
        inner = {{path = "{inner}", python = ">=3.9"}}
        roving = {{version = "*", extras = ["docker"], python = ">=3.11"}}
    """
    project.write({"pyproject.toml": table.replace("^1", "~0.5 || ^1")})
    assert "Only Poetry can choose among the versions of arrays" in project.install()
    project.write({"pyproject.toml": table})
    assert Requirements(str(project.root)).extras == {"docker"}
    assert project.install() == {"arrays": "1.0", "base": "1", "inner": "1"}
    project.write({"pyproject.toml": table.replace("^1", "newest")})
    assert "Poetry cannot read pyproject.toml" in project.install()


@pytest.mark.long
def test_poetrys_source_is_the_one_for_this_machine(project):
    table = f"""
        [tool.poetry.dependencies]
        sim = [
            {{version = "*", source = "OURS", platform = "{sys.platform}"}},
            {{version = "*", platform = "win32"}},
        ]
        [[tool.poetry.source]]
        name = "ours"
        url = "{project.private}"
        priority = "explicit"
    """
    assert project.write({"pyproject.toml": table}).install()["sim"] == "private"
    project.write({"pyproject.toml": table.replace("OURS", "theirs")})
    assert "sim is to come from theirs" in project.install()
    project.write({"pyproject.toml": table.replace("explicit", "supplemental")})
    assert "Only Poetry can tell what comes from ours" in project.install()


@pytest.mark.long
def test_poetrys_lock_says_where_the_dependencies_of_an_extra_are(project):
    make_wheel(project.top / "private", "engine", "1+cpu", ["sim", "solver"])
    make_wheel(project.root / "wheels", "solver", "1", mark="by path")
    table = f"""
        {HEAD}optional-dependencies = {{cpu = ["engine"], gpu = ["engine"]}}
        [tool.poetry.dependencies]
        solver = {{path = "wheels/solver-1-py3-none-any.whl", optional = true}}
        [[tool.poetry.source]]
        name = "ours"
        url = "{project.private}"
    """
    ours = (
        f'optional = true, source = {{type = "legacy", url = "{project.bare}", reference = "ours"}}'
    )
    needs = """dependencies = {sim = "*", solver = "*"}, markers = 'extra == "cpu"'"""
    by_path = 'source = {type = "file", url = "wheels/solver-1-py3-none-any.whl"}'
    lock = f"""package = [
        {{name = "arrays", version = "1.0"}},
        {{name = "engine", version = "1+cpu", {ours}, {needs}}},
        {{name = "engine", version = "1+gpu", {ours}, markers = 'extra == "gpu"'}},
        {{name = "Sim", version = "1", {ours}}},
        {{name = "solver", version = "1", {by_path}}},
        {{name = "unused", version = "1", {ours.replace("true", "false")}}},
    ]"""
    project.write({"pyproject.toml": table, "poetry.lock": lock, "requirements.txt": ".[cpu]"})
    marks = {"arrays": "1.0", "base": "1", "engine": "1+cpu", "sim": "private", "solver": "by path"}
    assert project.install() == marks


@pytest.mark.long
def test_a_pylock_with_extras_and_groups(project):
    def entry(pattern, marker):
        wheel = next(project.top.glob(f"public/{pattern}*"))
        name, version = wheel.name.split("-")[:2]
        return f"""
            [[packages]]
            name = "{name}"
            version = "{version}"
            marker = "{marker}"
            [[packages.wheels]]
            url = "{project.public}only-the-mirror-has/{wheel.name}"
            hashes = {{sha256 = "{hash_of(wheel)}"}}
        """

    lock = 'lock-version = "1.0"\ncreated-by = "pdm"\nextras = ["figures", "more"]\n'
    lock += 'dependency-groups = ["default"]\ndefault-groups = ["default"]'
    lock += entry("arrays-1", "'default' in dependency_groups")
    lock += entry("plots", "'figures' in extras") + entry("solver", "'more' in extras")
    table = f'{HEAD}optional-dependencies = {{figures = ["plots"], old = ["legacy"]}}'
    project.write({"pyproject.toml": table, "pylock.toml": lock, "requirements.txt": ".[figures]"})
    assert project.install() == {"arrays": "1.0", "base": "1", "plots": "1"}
    with pytest.raises(UsageError, match="has no legacy, which is in an extra"):
        project.write({"requirements.txt": ".[old]"}).plan()


@pytest.mark.long
def test_a_lock_as_pip_writes_it_has_files_of_this_machine_and_of_two_indexes(project):
    def entry(wheel, folder, table="[packages.wheels]"):
        name, version = wheel.name.split("-")[:2]
        return f"""
            [[packages]]
            name = "{name}"
            version = "{version}"
            [{table}]
            url = "{folder}{wheel.name}"
            hashes = {{sha256 = "{hash_of(wheel)}"}}
        """

    here, public = project.root / "my wheels", project.top / "public"
    lock = 'lock-version = "1.0"\ncreated-by = "pip"'
    lock += entry(make_wheel(here, "found", "1"), f"{here.as_uri()}/")
    lock += entry(make_wheel(here, "named", "1"), f"{here.as_uri()}/", "packages.archive")
    lock += entry(next(project.top.glob("private/sim*")), project.private)
    # Only the mirror has this one.
    lock += entry(next(public.glob("arrays-1*")), f"{project.public}gone/")
    marks = {"arrays": "1.0", "base": "1", "found": "1", "named": "1", "sim": "private"}
    assert project.write({"pylock.toml": lock}).install() == marks


@pytest.mark.long
def test_a_locked_version_binds_rovings_needs_though_the_project_does_not_install_it(project):
    make_wheel(project.top / "public", "base", "2")
    project.write({"pyproject.toml": f'{HEAD}optional-dependencies.more = ["base"]'})
    project.uv("lock", "--upgrade-package", "base==1")
    assert project.install() == {"base": "1"}


@pytest.mark.long
def test_a_pod_keeps_what_its_image_has_unless_that_does_not_fit(project):
    python, wheels = project.top / "image/bin/python", project.top / "in image"
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    had = [make_wheel(wheels, name, "0.1", mark="the image's") for name in ("arrays", "plots")]
    had.append(make_wheel(wheels, "framework", "0.1a0+built.here", ["legacy"]))
    subprocess.run(["uv", "-q", "pip", "install", "-p", python, "--no-deps", *had], check=True)
    python.with_name("tool").write_text(f"#!{python}\nimport sys; exec(sys.argv[1])")

    project.write({"requirements.txt": "framework\nplots\narrays>=1"})
    assert project.install(python=python) == {"arrays": "1.0", "base": "1", "legacy": "1"}
    show = "import arrays, importlib.metadata as m, plots; print(arrays.MARK, plots.MARK, end=' ')"
    show += "; print(len(list(m.distributions(name='plots'))))"
    tool = project.top / "elsewhere/venv/bin/tool"
    assert subprocess.check_output([tool, show], text=True) == "1.0 the image's 1\n"
    assert subprocess.check_output([python, "-c", show], text=True) == "the image's the image's 1\n"


@pytest.mark.parametrize(
    ("files", "listed"),
    [
        (
            {"pyproject.toml": f'{HEAD}dependencies = ["a"]\n[tool.poetry]\npackage-mode = false'},
            ["a"],
        ),
        ({"pyproject.toml": '[tool.poetry.dependencies]\na = "^1"'}, None),
        ({"poetry.lock": LOCK, "requirements.txt": "a==1"}, ["a==1"]),
        ({"poetry.lock": LOCK, "requirements.txt": "-e ."}, None),
        ({"uv.lock": LOCK, "requirements.txt": "a==1"}, ["a==1"]),
        ({"uv.lock": LOCK}, None),
        ({"requirements.txt": "-c pins.txt\na", "pins.txt": "a==1"}, None),
    ],
)
def test_ray_is_sent_only_a_list_that_says_everything(tmp_path, files, listed):
    for name, text in {"pyproject.toml": f'{HEAD}dependencies = ["a"]', **files}.items():
        (tmp_path / name).write_text(text)
    if listed:
        assert Requirements(str(tmp_path)).as_list() == listed
    else:
        with pytest.raises(UsageError, match="Ray can"):
            Requirements(str(tmp_path)).as_list()


@pytest.mark.long
def test_dependencies_that_only_the_build_tool_knows(project):
    project.write({**source_tree(".", "study", "legacy roving"), "main.py": "", ".env": PASSWORD})
    project.write({"setup.py": "import setuptools; open('needs.txt')"})
    assert project.install() == {"arrays": "1.0", "base": "1", "legacy": "1"}
    first = project.plan().digest
    assert project.write({"main.py": "edited"}).plan().digest == first
    assert project.write({"needs.txt": "plots"}).plan().digest != first


def test_an_environment_file_as_people_write_it(project):
    text = """
        name: study
        channels: [pytorch, conda-forge]
        dependencies:
          - conda-forge::python=3.12  # as on the cluster
          - scipy >=1.10
          - pip:
            - roving[rl]
            - -r more.txt
        variables: {LEVEL: 3.10}
    """
    wanted = Requirements(str(project.write({"environment.yml": text, "more.txt": "plots"}).root))
    assert (wanted.lines, wanted.extras) == (["plots"], {"rl"})
    assert wanted.conda == {
        "channels": ["pytorch", "conda-forge"],
        "dependencies": ["conda-forge::python=3.12", "scipy >=1.10", "python>=3.11"],
        "variables": {"LEVEL": "3.10"},
    }
    project.write({"environment.yml": "dependencies: [python=3.7]", "requirements.txt": "plots"})
    assert project.plan().origin == "requirements.txt"


@pytest.mark.long
def test_a_constraint_binds_a_package_that_only_roving_needs(project):
    make_wheel(project.top / "public", "base", "2")
    project.write({"requirements.txt": "-c pins.txt\nroving", "pins.txt": "base==1\narrays<2"})
    assert project.install() == {"base": "1"}
    assert "Roving needs arrays>=2" in project.install(["rl"])


@pytest.mark.long
def test_poetrys_lock_binds_a_standard_project_and_rovings_needs(project):
    make_wheel(project.top / "public", "base", "2")
    commit = commit_sim(project)
    commit_sim(project, "plots")
    table = f'{HEAD}dependencies = ["roving", "sim @ git+file://{project.top}/sim"]'
    lock = f"""
        [[package]]
        name = "base"
        version = "1"
        [[package]]
        name = "sim"
        version = "1"
        source = {{type = "git", url = "file://{project.top}/sim", resolved_reference = "{commit}"}}
    """
    project.write({"pyproject.toml": table, "poetry.lock": lock})
    assert project.install() == {"base": "1", "sim": "built"}
    own = f'[tool.poetry.dependencies]\nsim = {{git = "file://{project.top}/sim"}}'
    project.write({"pyproject.toml": own})
    assert project.install() == {"base": "1", "sim": "built"}
    project.write({"pyproject.toml": table.replace('"roving"', '"plots"')})
    with pytest.raises(UsageError, match=r"it has no plots\. Run `poetry lock`"):
        project.plan()


@pytest.mark.long
def test_a_lock_of_poetrys_may_use_the_public_index_beside_another(project):
    table = '[tool.poetry.dependencies]\nplots = "*"\n[[tool.poetry.source]]\nname = "ours"\n'
    lock = '[[package]]\nname = "plots"\nversion = "1"'
    project.write({"pyproject.toml": f'{table}url = "{project.private}"', "poetry.lock": lock})
    assert project.install() == {"base": "1", "plots": "1"}


@pytest.mark.parametrize(
    "settings",
    [
        '[tool.uv]\nextra-index-url = ["{}"]',
        '[tool.uv.pip]\nindex-url = "{}"',
        '[tool.poetry]\npackage-mode = false\n[[tool.uv.index]]\nurl = "{}"',
        "",
    ],
)
@pytest.mark.slow
def test_an_index_that_is_given_to_uv_comes_before_the_public_one(project, settings, monkeypatch):
    make_wheel(project.top / "private", "arrays", "2.1")
    if not settings:
        monkeypatch.setenv("UV_EXTRA_INDEX_URL", project.private)
    table = f'{HEAD}dependencies = ["sim"]\n{settings.format(project.private)}'
    assert project.write({"pyproject.toml": table}).install()["sim"] == "private"


@pytest.mark.long
def test_lines_that_pip_reads_and_uv_does_not(project):
    wheel = make_wheel(project.top / "private", "plots", "2")
    lines = [
        f"--extra-index-url {project.private} --trusted-host 127.0.0.1",
        "--require-hashes",
        f"plots --hash=sha256:{hash_of(wheel)}",
        "arrays==1.0 -f https://wheels.invalid/all.html",
        '-e "sim"',
    ]
    project.write({"requirements.txt": "\n".join(lines), **source_tree("sim", "sim")})
    assert project.install() == {"arrays": "1.0", "base": "1", "plots": "2", "sim": "built"}
    assert b"--allow-insecure-host=127.0.0.1" in project.plan().files["plan.json"]


@pytest.mark.long
def test_the_lock_of_a_workspace_that_is_no_project(project):
    project.write(source_tree("libs/sim", "sim", "arrays"))
    project.write({"pyproject.toml": '[tool.uv.workspace]\nmembers = ["libs/*"]'})
    project.uv("lock", "--upgrade-package", "arrays==1.0")
    assert project.install() == {"arrays": "1.0", "base": "1", "sim": "built"}


def test_a_lock_that_spells_or_overrides_a_pin_is_not_out_of_date(project):
    table = f'{HEAD}dependencies = ["arrays==1.0", "plots==01"]\n'
    project.write({"pyproject.toml": f'{table}[tool.uv]\noverride-dependencies = ["arrays>=2"]'})
    project.uv("lock")
    assert project.plan().origin == "uv.lock"


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": "from setuptools import setup\nsetup(  # Ours.\n    name='Study',\n)"},
        {"setup.cfg": "[tool]\nname = plugin\n[metadata]\nversion = 1\nname = study"},
    ],
)
@pytest.mark.slow
def test_a_project_that_setuptools_names_is_not_asked_of_an_index(project, files):
    make_wheel(project.root / "wheels", "plugin", "1", ["study"])
    project.write({**files, "requirements.txt": "-f wheels\nplugin"})
    assert project.install() == {"base": "1", "plugin": "1"}
