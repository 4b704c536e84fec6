import json
import struct

import numpy as np
import pytest
import safetensors.numpy

from ortkv import Error
from ortkv._batch_axis import add_batch_axis
from ortkv._jobs.files import arrays, outputs
from ortkv._jobs.files.feeds import read_feeds
from ortkv._jobs.files.table import read_table
from ortkv_format.manifest import Input

POINTS = [[1.5, -2.25, 3], [1234.5, 0.125, 6]]
PLAIN = "x,y,z\n1.5,-2.25,3\n1234.5,0.125,6\n"
TABLES = {
    "plain": PLAIN,
    "no header": PLAIN[6:],
    "tabs": PLAIN.replace(",", "\t"),
    "spaces": "  1.5  -2.25   3\n1234.5 0.125 6 \n",
    "numpy": "# x y z\n1.5e+00 -2.25e+00 3e+00\n1.2345e+03 1.25e-01 6e+00\n",
    "decimal commas": "X;Y;Z\r\n1,5;-2,25;3\r\n1.234,5;0,125;6\r\n",
    "quoted commas": 'x,y,z\n"1,5","-2,25",3\n"1234,5","0,125",6\n',
    "thousands": 'x,y,z\n1.5,\u22122.25,3\n"1,234.5",0.125,6\n',
    "title": f"\ufeffProbe points 2024,,\n\n{PLAIN},,\n\n",
    "excel hint": "sep=;\n" + PLAIN.replace(",", ";"),
    "units": "x,y,z\n[m],[m],[m]\n" + PLAIN[6:],
    "bare units": "z,y,x\nmm,cm,m\n3,-2.25,1.5\n6,0.125,1234.5\n",
    "some units": "x,y,z,id\nmm,mm,-,\n1.5,-2.25,3,1\n1234.5,0.125,6,2\n",
    "other order": "id,Z (m),Y (m),X (m)\np1,3,-2.25,1.5\np2,6,0.125,1234.5\n",
    "paraview": '"p","Points:0","Points:1","Points:2"\n9,1.5,-2.25,3\n9,1234.5,0.125,6\n',
    "pandas": ",0,1,2\n0,1.5,-2.25,3\n1,1234.5,0.125,6\n",
    "trailing delimiter": PLAIN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("kind", TABLES)
def test_tables_as_people_save_them(tmp_path, kind, encoding):
    (tmp_path / "t.csv").write_bytes(TABLES[kind].encode(encoding))
    assert read_table(tmp_path / "t.csv", width=3).tolist() == POINTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y;z\n1,234;2;3\n", "line 2.*'1,234'.*--decimal"),
        ("x;y;z\n1,5;2.5;3\n", "line 2.*'2.5'"),
        ("1.5,2.O,3\n4,5,6\n", "line 1.*'2.O'"),
        ("1.5,2\n4,5,6\n7,8,9\n", "line 1, has 2 cells"),
        (PLAIN + "1,2\n", "line 4, has 2 cells"),
        ("n,x,y,z\na,1,2,3\nTotal,1,2,3\n", "line 3.*total"),
        ("0,1,2\n1.5,2.5,3.5\n", "header or a row"),
        ("a,b,c,d\n1,2,3,4\n", "4 columns.*expected 3"),
        ("1,5,2,5,3,5\n", "6 columns"),
        ("x,y,z\n#DIV/0!,#DIV/0!,#REF!\n1,2,3\n", "line 2.*'#DIV/0!'"),
        ("x,y,z\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(Error, match=message):
        read_table(tmp_path / "t.csv", width=3)


def test_options_settle_what_is_ambiguous(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("A;B;C\n1,234;2;3\n")
    assert read_table(path, ["c", "1"], decimal=",").tolist() == [[3, 1.234]]
    assert read_table(path, ["a"], decimal=".").tolist() == [[1234]]


def test_an_empty_cell_is_nan_with_a_warning(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,c\n1,,3\n4,5,\n")
    with pytest.warns(match="line 2"):
        np.testing.assert_equal(read_table(tmp_path / "t.csv"), [[1, np.nan, 3], [4, 5, np.nan]])


@pytest.mark.parametrize(
    ("shape", "axis", "given", "fitted"),
    [
        ([1, "N", 3], 1, (5, 3), (1, 5, 3)),
        (["B", "N", "F"], 1, (5, 4), (1, 5, 4)),
        (["N", "B", 3], 0, (5, 3), (5, 1, 3)),
        (["B", "N", 1], 1, (5,), (1, 5, 1)),
        (["B", "N"], None, (5,), (1, 5)),
        ([1, "N", 3], 1, (5, 4), (5, 4)),
        (["N", "B", "F"], 0, (5, 4), None),
    ],
)
def test_a_batch_axis_is_added_where_that_is_unambiguous(shape, axis, given, fitted):
    entry = Input("x", "float32", tuple(shape), "query", axis=axis)
    if fitted is None:
        with pytest.raises(Error, match="could mean"):
            add_batch_axis(np.zeros(given), entry, [entry])
    else:
        assert add_batch_axis(np.zeros(given), entry, [entry]).shape == fitted


@pytest.mark.parametrize("name", ["out", "out.npz", "out.safetensors"])
def test_what_is_written_reads_back_with_awkward_names(tmp_path, name):
    values = {key: np.random.rand(2, 3) for key in ("/a/b:0", "é è", "CON", "=1+1")}
    outputs.write(tmp_path / name, [outputs.Result(key, [a]) for key, a in values.items()])
    inputs = [Input(key, "float64", (2, 3), "anchor") for key in values]
    np.testing.assert_equal(read_feeds([str(tmp_path / name)], inputs).feeds, values)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    if name != "out":
        load = np.load if name == "out.npz" else safetensors.numpy.load_file
        np.testing.assert_equal(dict(load(tmp_path / name)), values)


def test_names_cannot_leave_the_folder_or_run_in_a_spreadsheet(tmp_path):
    results = [outputs.Result(name, [np.ones(1)]) for name in ("../up", "=cmd()\x1b", "y", "Y")]
    outputs.write(tmp_path / "out", results)
    assert len({path.name.lower() for path in (tmp_path / "out").iterdir()}) == 4
    outputs.write(tmp_path / "out.csv", results)
    assert (tmp_path / "out.csv").read_text().splitlines()[0] == "../up,'=cmd()\\x1b,y,Y"


@pytest.mark.parametrize("axis", range(3))
def test_parts_larger_than_a_block_join_on_any_axis(tmp_path, monkeypatch, axis):
    for module in (arrays, outputs):
        monkeypatch.setattr(module, "BLOCK_BYTES", 200)
    parts = [np.random.rand(5, 6, 4), np.asfortranarray(np.random.rand(5, 6, 4))]
    outputs.write(tmp_path / "out.npz", [outputs.Result("y", parts, axis)])
    np.testing.assert_equal(arrays.read_npz(tmp_path / "out.npz")["y"], np.concatenate(parts, axis))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_pickles_and_damage_are_refused(tmp_path, save):
    path = tmp_path / "in.npz"
    save(path, x=np.array([{"a": 1}], object))
    with pytest.raises(Error, match="pickled"):
        arrays.read_npz(path)
    save(path, x=np.random.rand(1000))
    whole = path.read_bytes()
    for damaged in (whole[:-100], whole[:500] + b"!!" + whole[502:], b""):
        path.write_bytes(damaged)
        with pytest.raises(Error, match="damaged"):
            arrays.read_npz(path)


def test_a_short_npy_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(100))
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-8])
    with pytest.raises(Error, match="cut short"):
        arrays.read_npy(tmp_path / "x.npy")


def test_bfloat16_safetensors_read_as_float32(tmp_path):
    header = json.dumps({"x": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "x").write_bytes(struct.pack("<Q", len(header)) + header + b"\xc0\x3f\x00\xc0")
    assert arrays.read_safetensors(tmp_path / "x")["x"].tolist() == [1.5, -2]
