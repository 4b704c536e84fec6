import gc
import tempfile

import numpy as np
import pytest

from ortkv import Error
from ortkv._jobs.files import outputs, parquet
from ortkv._jobs.files.feeds import read_feeds
from ortkv_format.manifest import Input

pyarrow = pytest.importorskip("pyarrow")
write_table = pytest.importorskip("pyarrow.parquet").write_table

POINTS = np.arange(30, dtype=np.float32).reshape(10, 3)
X, Y, Z = POINTS.T


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, tmp_path):
    """Also checks that a test leaves no temporary file."""
    monkeypatch.setattr(parquet, "_ROWS_AT_A_TIME", 4)
    monkeypatch.setattr(parquet, "BLOCK_BYTES", 64)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    gc.collect()
    assert not list(tmp_path.glob("*.rows"))


def read(argument, shape=(1, "n", 3)):
    entry = Input("points", "float32", tuple(shape), "query", axis=1)
    return read_feeds([f"points={argument}"], [entry]).feeds["points"]


@pytest.mark.parametrize(
    ("columns", "chosen"),
    [
        ({"id": range(10), "Z": Z, "X": X, "Y": Y}, ""),
        ({"a": X, "b": Y, "c": Z}, ""),
        ({"c": Z, "name": list("abcdefghij"), "b": Y, "a": X}, ":a,b,c"),
        ({"position": list(POINTS)}, ""),
        ({"plan": list(POINTS[:, :2]), "height": Z}, ""),
    ],
)
def test_columns_become_rows_of_an_input(columns, chosen, tmp_path):
    write_table(pyarrow.table(columns), tmp_path / "in.parquet", row_group_size=6)
    np.testing.assert_array_equal(read(f"{tmp_path}/in.parquet{chosen}"), POINTS[None], strict=True)


def test_a_third_coordinate_is_not_dropped_to_fit(tmp_path):
    write_table(pyarrow.table({"x": X, "y": Y, "z": Z}), tmp_path / "in.parquet")
    assert read(tmp_path / "in.parquet", (1, "n", 2)).shape[-1] == 3  # The session refuses it.


def test_a_folders_files_are_read_in_numerical_order(tmp_path):
    (folder := tmp_path / "in.parquet").mkdir()
    (folder / "_SUCCESS").touch()
    for index, row in enumerate(POINTS):
        write_table(pyarrow.table({"position": [row]}), folder / f"part-{5 + index}.parquet")
    np.testing.assert_array_equal(read(folder), POINTS[None])


@pytest.mark.parametrize(
    ("columns", "chosen", "message"),
    [
        ({"x": X, "y": Y}, ":x,y,z", "has no column 'z'"),
        ({"x": X, "name": list("abcdefghij")}, "", "holds string"),
        ({"position": [[1.0, 2.0], [3.0]]}, "", "differ in length"),
        ({"position": 4 * [[1.0, 2.0]] + [[3.0]]}, "", "one type and width"),
        ({"id": [1, None]}, "", "missing values"),
        ({"x": X[:0]}, "", "holds no values"),
    ],
)
def test_bad_columns_are_named(columns, chosen, message, tmp_path):
    write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    with pytest.raises(Error, match=message):
        read(f"{tmp_path}/in.parquet{chosen}")


def test_a_missing_float_is_nan_with_a_warning(tmp_path):
    write_table(pyarrow.table({"x": [1.0, None]}), tmp_path / "in.parquet")
    with pytest.warns(UserWarning, match="NaN"):
        np.testing.assert_array_equal(read(tmp_path / "in.parquet", (1, "n")), [[1, np.nan]])


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "in.parquet").write_text("x,y,z\n1,2,3\n")
    with pytest.raises(Error, match="is not Parquet"):
        read(tmp_path / "in.parquet")


def test_outputs_become_columns_and_read_back(tmp_path):
    blocks = POINTS[None, :, :, None] * np.float32([1, -1])
    named = {"pressure": X[None, :, None], "velocity": POINTS[None], "blocks": blocks}
    path = tmp_path / "out.parquet"
    outputs.write(path, [outputs.Result(name, [a], row_axis=1) for name, a in named.items()])
    written = pyarrow.parquet.read_table(path).to_pydict()
    assert written == {
        "pressure": list(X),
        "velocity": POINTS.tolist(),
        "blocks": blocks[0].tolist(),
    }
    np.testing.assert_array_equal(read(f"{path}:blocks", (1, "n", 3, 2)), blocks, strict=True)
