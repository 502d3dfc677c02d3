import os
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import pytest

import roving
from roving import _config, _init
from roving._config import sources
from roving._config.sources import restore

pytestmark = pytest.mark.pure

FILE = """\
backend = "rehearsal"  # café
lost_after = 30

[targets.rehearsal]
backend = "local"
supervised = true
workers_per_job = 4
"""
EXPECTED = _config.Settings("local", supervised=True, workers_per_job=4, lost_after=30.0)


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("ROVING_")]:
        monkeypatch.delenv(name)
    yield
    monkeypatch.undo()


def load(**arguments):
    return _init.load(arguments)[0]._replace(target="local")


def test_arguments_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    assert load() == _config.Settings()
    (tmp_path / "roving.toml").write_text(FILE)
    assert load() == EXPECTED
    monkeypatch.setenv("ROVING_WORKERS_PER_JOB", "8")
    monkeypatch.setenv("ROVING_SUPERVISED", "off")
    assert load() == EXPECTED._replace(workers_per_job=8, supervised=False)
    assert load(workers_per_job=2).workers_per_job == 2


def test_a_targets_keys_apply_only_when_it_is_chosen(tmp_path):
    (tmp_path / "roving.toml").write_text(FILE)
    assert load(backend="local") == _config.Settings(lost_after=30.0)


@pytest.mark.parametrize(
    "text",
    [
        "[tool.roving]\nlost_after = 3",
        '[ tool . "roving" ]\nlost_after = 3',
        "[tool]\nroving.lost_after = 3",
        "tool = { roving = { lost_after = 3 } }",
    ],
)
def test_pyproject_is_found_from_a_folder_below(tmp_path, monkeypatch, text):
    (tmp_path / "pyproject.toml").write_text(text)
    (tmp_path / "below").mkdir()
    (tmp_path / "below" / "pyproject.toml").write_text('roving = "^1"\nnot [ ours')
    monkeypatch.chdir(tmp_path / "below")
    assert load().lost_after == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_editors_save_it_reads_the_same(tmp_path, encoding, newline):
    (tmp_path / "roving.toml").write_text(FILE, encoding=encoding, newline=newline)
    assert load() == EXPECTED


def test_a_file_in_a_legacy_encoding_is_refused_unless_it_is_another_tools(tmp_path):
    (tmp_path / "pyproject.toml").write_text("# café", encoding="cp1252")
    assert load() == _config.Settings()
    (tmp_path / "roving.toml").write_text(f"\n{FILE}", encoding="cp1252")
    with pytest.raises(roving.UsageError, match=r"line 2 has the byte 0xe9\. Save it as UTF-8"):
        load()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[target.hpc]", r"Did you mean 'targets'\?"),
        ("[targets.hpc]\npartition = 'gpu'", "the target hpc needs a backend"),
        ("time = '1:30'", 'a span such as "90m"'),
        ("backand = 'local'", r"Unknown setting 'backand'. Did you mean 'backend'\?.*roving.toml"),
        ("backend = 'locl'", r"Unknown backend or target 'locl'. Did you mean 'local'\?"),
        ("workers_per_job = 0", "workers_per_job is 0 in .*, but must be a whole number above 0"),
        ("lost_after = nan", "must be a number of seconds above 0"),
        ("[targets.a]\nsupervised = 'maybe'", "target a, but must be true or false"),
        ("targets = 3", "each target must be a table"),
        ("backend = local", "not valid TOML.*line 1"),
        ("lost_after =\xa030", "line 1: .* a no-break space"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, message):
    (tmp_path / "roving.toml").write_text(text + "\n")
    with pytest.raises(roving.RovingError, match=message):
        roving.init()


def variables_of_a_link(alias):
    """All that Kubernetes sets for a Service of this name, and Docker for a link."""
    address = "tcp://10.0.0.7:80"
    suffixes = {
        "SERVICE_HOST": "10.0.0.7", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80",
        "PORT": address, "PORT_80_TCP": address, "PORT_80_TCP_PROTO": "tcp",
        "PORT_80_TCP_PORT": "80", "PORT_80_TCP_ADDR": "10.0.0.7",
        "PORT_5_UDP": "udp://[fd00::7]:5", "NAME": f"/web/{alias}", "ENV_TZ": "UTC",
    }  # fmt: skip
    prefix = alias.upper().replace("-", "_")
    return {f"{prefix}_{suffix}": value for suffix, value in suffixes.items()}


@pytest.mark.parametrize(
    "alias", ["roving", "roving-replica", "roving-replicas", "roving-docker", "roving-runtime"]
)
def test_the_variables_of_a_service_with_our_name_are_not_settings(monkeypatch, alias):
    for name, value in variables_of_a_link(alias).items():
        monkeypatch.setenv(name, value)
    assert load() == _config.Settings()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("BAKEND", "BACKEND"), ("PORT", "PORTS"), ("SERVICE_ACOUNT", "SERVICE_ACCOUNT")],
)
def test_a_misspelt_variable_is_refused(monkeypatch, typed, meant):
    monkeypatch.setenv(f"ROVING_{typed}", "50000")
    with pytest.raises(roving.UsageError, match=f"Did you mean 'ROVING_{meant}'"):
        load()


class PlainTuple(NamedTuple):
    queue: str
    slots: "int" = 1
    share: float | None = None
    exclusive: bool = False
    flags: tuple[str, ...] = ()
    shell: Literal["sh", "bash"] = "sh"
    spool: Path = Path("spool")


class PlainStruct(msgspec.Struct, frozen=True):
    queue: str
    slots: "int" = 1
    share: float | None = None
    exclusive: bool = False
    flags: list[str] = []
    shell: Literal["sh", "bash"] = "sh"
    spool: Path = Path("spool")


@pytest.mark.parametrize("options", [PlainTuple, PlainStruct])
def test_a_plug_ins_options_need_only_plain_annotations(monkeypatch, options):
    def option_types(backend):
        return {"grid": options}

    def load_grid(**arguments):
        return sources.load({"backend": "grid", **arguments}, option_types)[0]

    monkeypatch.setenv("ROVING_SLOTS", "4")
    settings = load_grid(queue="all.q", share="0.5", exclusive="yes", flags="-l a,b", spool="/s")
    assert list(settings.options.flags) == ["-l a,b"]
    assert settings.options.spool == Path("/s")
    assert settings.changed() == {
        "backend": "grid", "queue": "all.q", "slots": 4, "share": 0.5, "exclusive": True,
        "flags": settings.options.flags, "spool": "/s",
    }  # fmt: skip
    assert restore(settings.changed(), option_types).options == settings.options
    with pytest.raises(roving.UsageError, match="but must be one of bash, sh"):
        load_grid(queue="all.q", shell="zsh")
    with pytest.raises(roving.UsageError, match="grid needs the setting queue"):
        load_grid()


def test_in_a_job_the_shipped_file_does_not_undo_what_the_submitter_chose(tmp_path, monkeypatch):
    (tmp_path / "roving.toml").write_text("worker_gpu = 1")
    monkeypatch.setenv("ROVING_PARCEL", str(tmp_path))
    assert load().worker_gpu == 0


@pytest.mark.parametrize(("span", "hours"), [("1h30m", 1.5), ("1:30:00", 1.5), ("2-01:00:00", 49)])
def test_a_span_is_in_units_or_as_slurm_has_it(span, hours):
    assert load(time=span).time == 3600 * hours
