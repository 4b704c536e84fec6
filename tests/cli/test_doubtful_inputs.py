"""Inputs that a graph accepts, and that are probably not what was meant."""

from pathlib import Path

import numpy as np
import pytest
from written_bundles import two_domain_feeds, two_domains

import ortkv
from ortkv._bundle.folder import add_to_report
from ortkv._jobs.files import arrays, doubts
from ortkv._jobs.files.feeds import Files
from ortkv._jobs.files.ranges import measure_ranges, range_warnings
from ortkv_format.manifest import Input

RUN = ("run", "bundle", "in.npz", "-o", "out.npz")


def test_clean_inputs_get_no_warning(cli, feeds):
    add_to_report(ortkv.Bundle.load("bundle"), ranges=measure_ranges(two_domain_feeds(seed=1)))
    assert "Warning" not in cli(*RUN).err


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["anchors", "volume"])
def test_values_that_are_not_finite(cli, feeds, name, value):
    feeds[name][0, 4, 1] = value
    np.savez("in.npz", **feeds)
    said = cli(*RUN).err
    assert f"{name!r}, from in.npz, has NaN or infinity in 1 of" in said and "[0, 4, 1]" in said
    assert "The output" in said or value == -np.inf


def test_a_mask_may_hold_minus_infinity_and_blocks_are_counted_together(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 64)
    mask = np.triu(np.full((9, 9), -np.inf), 1)
    assert doubts.not_finite(mask, masks=True) is None
    mask[[5, 8], 2] = np.nan
    assert "2 of its 81 values, the first at [5, 2]" in doubts.not_finite(mask, masks=True)


@pytest.mark.parametrize("role", ["anchor", "query"])
@pytest.mark.parametrize("others", [0, 3], ids=["alone", "beside normals"])
@pytest.mark.parametrize(
    ("scale", "advice"),
    [(39.37, "scale=0.0254"), (1 / 39.37, "scale=39.37"), (1000, "scale=0.001"), (1.3, None)],
)
def test_other_units(tmp_path, role, others, scale, advice):
    rng = np.random.default_rng(0)
    sample, given = rng.uniform(-1, 1, (2, 1, 500, 3 + others))
    given[..., :3] *= scale
    manifest = two_domains(tmp_path)[0].manifest
    manifest.report["ranges"] = measure_ranges({"a": sample})
    object.__setattr__(manifest, "inputs", [Input("a", "float32", None, role)])
    said = list(range_warnings(Files({"a": given}), manifest))
    assert (advice in said[0]) if advice else not said


def test_other_units_with_no_sample(cli, feeds):
    pyvista = pytest.importorskip("pyvista")
    pyvista.Cube().save("metres.vtp")
    pyvista.Cube().scale(39.37).save("inches.vtp")
    run = "run", "bundle", "surface=metres.vtp", "-o", "out.vtp"
    said = cli(*run, "anchors=inches.vtp").err
    assert "inches.vtp is 39.4 times the size of metres.vtp" in said and "scale=0.0254" in said
    said = cli(*run, "anchors=inches.vtp:scale=0.0254").err
    assert "Warning" not in said and "is 1 across. The bundle has no range" in said


ROWS = "".join(f"{10 + 2 * i},0.{i}5,0.{9 - i}\n" for i in range(6))


@pytest.mark.parametrize(
    ("header", "columns", "status", "message"),
    [
        ("id,x,y", "", 2, "'id' numbers the rows"),
        ("Node Number,X [m],Y [m]", "", 2, "'node number' numbers the rows"),
        (",x,y", "", 2, "'' numbers the rows"),
        ("probe name,x,y", "", 0, "looks like row numbers"),
        ("", "", 0, "looks like row numbers"),
        ("x,y,pressure", "", 0, "Warning"),
        ("id,x,y", ":id,x,y", 0, None),
        ("x,y,z", "", 0, None),
    ],
)
def test_columns_that_are_not_coordinates(cli, feeds, header, columns, status, message):
    Path("p.csv").write_text(f"{header}\n{ROWS}")
    said = cli(*RUN, f"volume=p.csv{columns}", status=status).err
    assert (message in said) if message else "Warning" not in said


def test_row_numbers_in_other_formats(cli, feeds):
    rows = np.loadtxt(ROWS.splitlines(), delimiter=",")
    np.save("p.npy", rows)
    assert "looks like row numbers" in cli(*RUN, "volume=p.npy").err
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table(list(rows.T), ["ID", "x", "y"]), "p.parquet")
    assert "'id' numbers the rows" in cli(*RUN, "volume=p.parquet", status=2).err
