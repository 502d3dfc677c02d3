"""The archives that `cp` and `fetch` unpack."""

import io
import os
import tarfile

import pytest

from roving._runner import exec_helper

pytestmark = pytest.mark.pure


def archive(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, kind, content in members:
            member = tarfile.TarInfo(name)
            member.type = kind
            if kind == tarfile.REGTYPE:
                member.size = len(content)
            else:
                member.linkname = content
            tar.addfile(member, io.BytesIO(content) if member.size else None)
    return io.BytesIO(data.getvalue())


TOP = "top", tarfile.DIRTYPE, ""


@pytest.mark.parametrize(
    "members",
    [
        [("top/../../outside/file", tarfile.REGTYPE, b"x")],
        [("{outside}/file", tarfile.REGTYPE, b"x")],
        [("top/door", tarfile.SYMTYPE, "{outside}")],
        [("top/door", tarfile.SYMTYPE, "../outside")],
        [("top/there-before/file", tarfile.REGTYPE, b"x")],
        [("top/there-before/folder", tarfile.DIRTYPE, "")],
        [("top/hard", tarfile.LNKTYPE, "{outside}/file")],
    ],
)
def test_nothing_is_written_outside_the_destination(tmp_path, members):
    (outside := tmp_path / "outside").mkdir()
    (destination := tmp_path / "destination").mkdir()
    (destination / "there-before").symlink_to(outside)
    filled = [
        [part.format(outside=outside) if isinstance(part, str) else part for part in member]
        for member in members
    ]
    assert len(exec_helper.unpack(archive(TOP, *filled), str(destination), exactly=True)) == 1
    assert (os.listdir(outside), os.listdir(destination)) == ([], ["there-before"])


def test_a_copy_that_breaks_off_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    half = archive(("file", tarfile.REGTYPE, bytes(100_000))).read(50_000)
    with pytest.raises(tarfile.ReadError):
        exec_helper.unpack(io.BytesIO(half), str(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("source", "destination", "result"),
    [
        ("tree", "new", "new/file"),
        ("tree", "exists", "exists/tree/file"),
        ("tree", "new/", "new/tree/file"),
        ("tree/file", "exists", "exists/file"),
        ("tree/file", "new/name", "new/name"),
    ],
)
def test_names_are_chosen_as_cp_chooses_them(tmp_path, source, destination, result):
    for folder in ("tree", "exists"):
        (tmp_path / folder).mkdir()
    (tmp_path / "tree/file").write_text("content")
    exec_helper.pack(f"{tmp_path}/{source}", stream := io.BytesIO())
    exec_helper.unpack(io.BytesIO(stream.getvalue()), f"{tmp_path}/{destination}")
    assert (tmp_path / result).read_text() == "content"


def test_a_hard_link_arrives_as_a_copy(tmp_path):
    members = ("top/last", tarfile.REGTYPE, b"weights"), ("top/best", tarfile.LNKTYPE, "top/last")
    assert exec_helper.unpack(archive(TOP, *members), str(tmp_path), exactly=True) == []
    assert (tmp_path / "best").read_bytes() == b"weights"
