"""Every public name, signature and manifest field of the first release still stands."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import ortkv

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = (FIXTURES / "released_api.txt").read_text().splitlines()


def signature_within(function, released):
    """The signature without annotations, and without new parameters that no caller notices."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    words = released.replace("=", " ").replace(",", " ").replace("*", " ").strip("()").split()
    for added in [p for p in reversed(parameters) if p.name not in words]:
        assert added.default is not added.empty
        assert added.kind is added.KEYWORD_ONLY or added is parameters[-1]
        parameters.remove(added)
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_name_and_its_signature(line):
    name = line.partition("(")[0]
    if name.startswith("ortkv.torch"):
        pytest.importorskip("torch")
    found, released = pkgutil.resolve_name(name), line.removeprefix(name)
    if released:
        assert signature_within(found, released) == released


def test_the_attributes_of_instances():
    session = ortkv.Session(FIXTURES / "format1/grow/bundle")
    bundle, cache = session.bundle, session.prime()
    assert type(bundle) is ortkv.Bundle
    assert (session.manifest, session.fallbacks) == (bundle.manifest, 0)
    assert bundle.folder == (FIXTURES / "format1/grow/bundle").resolve()
    assert (cache.fingerprint, cache.compression) == (bundle.fingerprint, None)
    assert len(cache.anchors_digest) == 64
    assert ortkv.__version__


def assert_reads_as(record, written):
    """Each key of the JSON is a field of the record, with the same value."""
    if isinstance(written, dict):
        for key in written.keys() - {"slot"}:
            found = record[key] if isinstance(record, dict) else getattr(record, key)
            assert_reads_as(found, written[key])
    elif isinstance(written, list):
        for found, item in zip(record, written, strict=True):
            assert_reads_as(found, item)
    else:
        assert record == written


@pytest.mark.parametrize("mode", ["query", "split", "grow"])
def test_every_manifest_field(mode):
    folder = FIXTURES / "format1" / mode / "bundle"
    bundle, written = ortkv.Bundle.load(folder), json.loads((folder / "manifest.json").read_text())
    assert bundle.to_json() == written
    assert_reads_as(bundle.manifest, written)
    assert bundle.manifest.anchors == written.get("anchors")
