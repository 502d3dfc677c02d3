import codecs

import pytest

from roving._errors import UsageError
from roving._sweeps import points

pytestmark = pytest.mark.pure


def gather(grid, file, samples, over=()):
    return points.choose(points.read(grid, file), samples, over)


RUNS = [{"lr": "1e-3", "name": "café"}, {"lr": "0.10", "name": "no"}]
FILES = {
    "runs.csv": "lr,name\n1e-3,café\n0.10,no\n",
    "excel.CSV": 'sep=;\nlr;name;;\n1e-3;"café";;\n;;;\n0.10; no;;',
    "pandas.csv": ",lr,name\n0,1e-3,café\n1,0.10,no\n",
    "runs.tsv": "\nlr\tname\n1e-3\tcafé\n\n0.10\tno\n\n",
    "runs.json": '[{"lr": 1e-3, "name": "café"}, {"name": "no", "lr": 0.10}]',
    "runs.jsonl": '{"lr": 1e-3, "name": "café"}\n\n{"name": "no", "lr": 0.10}',
    "runs.yaml": "- {lr: 1e-3, name: café}\n- lr: 0.10  # a comment\n  name: no\n",
    "runs.toml": '[[run]]\nlr = 1e-3\nname = "café"\n[[run]]\nlr = 0.10\nname = "no"\n',
}
SAVED_AS = {
    "plainly": str.encode,
    "with a mark": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "as UTF-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_text_that_was_written(name, how, tmp_path):
    (tmp_path / name).write_bytes(SAVED_AS[how](FILES[name]))
    assert gather([], str(tmp_path / name), None) == RUNS


@pytest.mark.parametrize("name", FILES)
def test_a_file_in_a_legacy_code_page_is_refused_and_not_misread(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode("cp1252"))
    with pytest.raises(UsageError, match=r"line \d has the byte 0xe9. Save it as UTF-8"):
        gather([], str(tmp_path / name), None)


def test_a_grid_is_every_combination(tmp_path):
    expected = [{"h": h, "seed": seed} for h in ("64,64", "32") for seed in ("-1", "0", "007")]
    assert gather(['h="64,64", 32', "seed=-1..0,007"], None, None) == expected
    (tmp_path / "grid.yaml").write_text("h: [[64, 64], 32]\nseed: [-1..0, 007..007]")
    assert gather([], str(tmp_path / "grid.yaml"), None) == expected


def test_draws_repeat_and_more_of_them_begin_with_the_same():
    grid = ["lr=loguniform(1e-5,1e-1)", "depth=randint(1,3)", "p=uniform(-1,1)", "kind=a,b"]
    many = gather(grid, None, 400)
    assert gather(grid, None, 5) == many[:5]
    assert 160 < sum(float(point["lr"]) < 1e-3 for point in many) < 240
    assert all(1e-5 <= float(p["lr"]) <= 1e-1 and -1 <= float(p["p"]) <= 1 for p in many)
    assert len({(point["depth"], point["kind"]) for point in many}) == 6


@pytest.mark.parametrize(
    ("grid", "samples", "message"),
    [
        ([], None, "either --grid"),
        (["seed"], None, "has no values"),
        (["seed=1,,2"], None, "empty value"),
        (["seed=1", "seed=2"], None, "names seed twice"),
        (["seed=1,1"], None, "seed=1 is given twice"),
        (["seed=3..1"], None, "has no values"),
        (["p=0.1..0.5"], None, "a range is of whole numbers"),
        (["a b=1"], None, "cannot name a parameter"),
        (["a=0..999", "b=0..999"], None, "can have 10,000 runs"),
        (["a=0..99999999999"], None, "can have 10,000 runs"),
        (["lr=uniform(0,1)"], None, "--samples N"),
        (["lr=loguniform(0,1)"], 2, "two numbers above 0"),
        (["a=1,2"], 3, "only 2 different"),
    ],
)
def test_a_wrong_grid_is_refused(grid, samples, message):
    with pytest.raises(UsageError, match=message):
        gather(grid, None, samples)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a,b\n1,2\n3\n", "line 3 has 1 values for 2 columns"),
        ("a.csv", "My runs\na,b\n1,2\n", "with no title above it"),
        ("a.csv", "a\nx\0\n", "has a null character"),
        ("a.csv", "a,a\n1,2\n", "two columns have one name"),
        ("a.csv", "a,b\n", "must hold a list of runs"),
        ("a.csv", "", "must hold a list of runs"),
        ("a.json", '[{"a": 1}, {"b": 1}]', "runs 1 and 2 do not both have a"),
        ("a.json", "[{", "not valid JSON"),
        ("a.yaml", "a: []", "a has no values"),
        ("a.yaml", "a: [1]\na: [2]", "has a twice"),
        ("a.json", '[{"a": {"x": 0.5}}]', "cannot be a table"),
        ("a.xlsx", "", "End its name in"),
    ],
)
def test_a_wrong_file_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        gather([], str(tmp_path / name), None)


def test_no_value_leads_out_of_the_sweep_or_into_anothers_folder():
    values = "../../x", "a/b", "a_b", "A_b", "a b", "x" * 300, "x" * 301, ""
    folders = [points.folder_of({"key": value}) for value in values]
    assert len({folder.lower() for folder in folders}) == len(values)
    assert all("/" not in folder and len(folder) < 120 for folder in folders)
    assert points.folder_of({"seed": "0", "lr": "1e-3"}) == "lr=1e-3,seed=0"


def test_only_a_parameters_name_is_filled_in_and_only_once():
    text = '{a} ${a} {b} {"c": 1} {other}'
    assert points.fill(text, {"a": "{b}", "b": "\\1"}) == '{b} ${a} \\1 {"c": 1} {other}'
    with pytest.raises(UsageError, match=r"no \{seed\}.* It has \{sed\}"):
        points.refuse_unused({"seed": "1"}, ["--seed={sed}"])
    with pytest.raises(UsageError, match=r"has \{lr\}, and the parameters are seed"):
        points.refuse_unused({"seed": "1"}, ["{seed}", "--lr={lr}"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,lr,steps\na,0.1,100\nb,0.2,200\nTotal,0.3,300\n", "line 4 is a row of totals"),
        ("lr,steps\n0.1,100\n0.2,200\n\nTOTAL:,300\n", "line 5 is a row of totals"),
        ("name;lr\na;0,1\nb;0,2\nSumme;0,3\n", "line 4 is a row of totals"),
        ("name,lr,steps\na,0.1,100\nb,0.2,200\n,,300\n", "line 4 is a row of totals"),
        ("name,lr\na,0.1\nb,0.2\nc,0.7\nAverage,0.333\n", "line 5 is a row of totals"),
        ("name,n\na,1\nb,2\nSubtotal,3\nc,4\nd,5\nTotal,12\n", "line 4 is a row of totals"),
        ("name,n\nTotal,3\na,1\nb,2\n", "line 2 is a row of totals"),
        ("name,n\na,1\nb,2\nall,=SUM(B2:B3)\n", "line 4 is a row of totals"),
        ("name,n\na,1\nb,2\nTotal (2 runs),3\n", "line 4 is a row of totals"),
        ("lr,n\n0.1,5\n0.2,7\nTotal,12\n0.3,1\nTotal,1\n", "line 4 is a row of totals"),
        ('name,n\na,"500,000"\nb,"2,000,000"\nTotal,"2,500,000"\n', "line 4 is a row of totals"),
        ("name,lr\na,0.1\nb,0.2\nc,0.7\nMedian,0.2\n", "line 5 is a row of totals"),
        ("name,lr\na,0.1\nb,0.2\nc,0.7\nTotal,3\n", "line 5 is a row of totals"),
        ("name,budget\n,GPU-hours\na,1\nb,2\n", "line 2 is a row of units"),
        ("env,steps\nid,millions\nA,1\nB,2\n", "line 2 is a row of units"),
        ("name,lr,time\n,-,s\na,0.1,100\nb,0.2,200\n", "line 2 is a row of units"),
        ("mass\n[kg]\n1\n2\n", "line 2 is a row of units"),
        ("force,angle\nnewton,radian\n1,2\n", "line 2 is a row of units"),
    ],
)
def test_a_row_of_totals_or_units_is_refused(text, message, tmp_path):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        gather([], str(tmp_path / "runs.csv"), None)


@pytest.mark.parametrize(
    "text",
    [
        "reduction,seed\nmean,0\nmean,1\nsum,0\nsum,1\n",
        "reduction,lr\nnone,0.1\nmax,0.1\nmean,0.1\n",
        "reduction,lr\nmean,0.1\nsum,0.1\n",
        "loss,lr\npolicy,0.1\nvalue,0.1\ntotal,0.1\n",
        "loss,seed\npolicy,0\npolicy,1\ntotal,0\ntotal,1\n",
        "filter,size\nbox,3\ngauss,5\nmedian,7\n",
        "seed\n1\n2\n3\n",
        "reduction,size\nnone,1\nmax,2\nsum,3\n",
        "filter,size\nbox,3\ngauss,7\nmedian,5\n",
        "pooling,lr\nMax,0.1\nMin,0.1\nAverage,0.1\n",
        "loss,weight,clip\npolicy,1,5\nvalue,2,5\ntotal,4,\n",
        "penalty,weight\nl1,1\nl2,1\ntotal variation,1\n",
        "target_kl,lstm\nnone,none\n0.01,64\n0.02,128\n",
        "batch,lr\nwhole,0.1\n32,0.1\n",
        "name,limit\na,\nb,5\nc,\n",
    ],
)
def test_a_run_that_only_resembles_such_a_row_is_kept(text, tmp_path):
    (tmp_path / "runs.csv").write_text(text)
    assert len(gather([], str(tmp_path / "runs.csv"), None)) == text.count("\n") - 1
