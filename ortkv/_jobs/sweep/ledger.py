"""A sweep's folder: each case's fields, a record of how they were made, and the table."""

import csv
import hashlib
import json
import shutil
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ortkv._bundle.atomic import atomic_file, scratch_space
from ortkv._errors import Error
from ortkv._jobs.files.feeds import Files
from ortkv._jobs.files.journal import digest
from ortkv._jobs.files.names import file_stem, spreadsheet_text
from ortkv._jobs.files.ranges import UNLIKE, advice
from ortkv._jobs.sweep.forces import Integrals, Reference

TABLE, FIELDS, _RECORDS = "forces.csv", "fields", ".cases"


@dataclass
class Record:
    status: str = "pending"
    key: str = ""
    """The `identity` of the run that was begun, or finished."""
    files: dict[str, str] = field(default_factory=dict)
    """The digests of what that run wrote, by name."""
    integrals: Integrals = field(default_factory=dict)
    size: float = 0
    lossy: str = ""
    messages: list[str] = field(default_factory=list)


def identity(files: Files, settings: object) -> str:
    """A digest of what was read, and not of file names or dates: a mesh may have many files."""
    feeds = {name: digest(array) for name, array in files.feeds.items()}
    meshes = [[mesh.choice.facing, *map(digest, mesh.contents())] for mesh in files.meshes.values()]
    places = {name: place.on_cells for name, place in files.locations.items()}
    text = json.dumps([feeds, meshes, places, repr(settings)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self._records = folder, folder / _RECORDS
        if folder.is_file() or (not self._records.is_dir() and any(folder.glob("*"))):
            raise Error(f"{folder} exists, and is not an earlier sweep's. Name a new folder.")

    def prepare(self) -> None:
        self._records.mkdir(parents=True, exist_ok=True)

    def progress(self, name: str) -> Path:
        """The output that names a case's journal, which lets it resume part-way."""
        return self._work_file(name, ".npz")

    def discard_progress(self, name: str) -> None:
        shutil.rmtree(self._work_file(name, ".npz.partial"), ignore_errors=True)

    def _work_file(self, name: str, suffix: str) -> Path:
        return self._records / f"{file_stem(name)}{suffix}"

    def field_file(self, name: str, rows: str | None, suffix: str) -> Path:
        stem = file_stem(name) if rows is None else f"{file_stem(name)}.{file_stem(rows)}"
        return self.folder / FIELDS / f"{stem}{suffix}"

    def load(self, name: str) -> Record:
        with suppress(
            OSError, ValueError, TypeError
        ):  # Without its record, a case just runs again.
            return Record(**json.loads(self._work_file(name, ".json").read_text()))
        return Record()

    def save(self, name: str, record: Record) -> None:
        with scratch_space(self.folder):
            self._work_file(name, ".json").write_text(json.dumps(asdict(record)))

    def digests(self, names: Sequence[str]) -> dict[str, str]:
        """Of those files of fields that exist."""
        found = {}
        for name in names:
            with suppress(OSError), (self.folder / FIELDS / name).open("rb") as file:
                found[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return found

    def remove(self, files: Mapping[str, str]) -> None:
        """Outdated fields, unless someone has changed them."""
        for name, found in self.digests(list(files)).items():
            if found == files[name] and Path(name).name == name:
                (self.folder / FIELDS / name).unlink()

    def write_table(self, rows: Sequence[Mapping[str, str | float]]) -> None:
        header = max((list(row) for row in rows), key=len)
        cells = ([_cell(row.get(name, "")) for name in header] for row in rows)
        with (
            atomic_file(self.folder / TABLE) as staged,
            staged.open("w", newline="", encoding="utf-8") as file,
        ):
            csv.writer(file, lineterminator="\n").writerows([header, *cells])


def table(records: Mapping[str, Record], reference: Reference) -> list[dict[str, str | float]]:
    odd = odd_sizes(records)
    rows: list[dict[str, str | float]] = []
    for name, record in records.items():
        done = record.status == "done"
        messages = [*record.messages, *filter(None, [record.lossy, odd.get(name)])]
        rows.append(
            {
                "case": name,
                "status": record.status,
                **(reference.columns(record.integrals) if done and record.integrals else {}),
                "fields": " ".join(f"{FIELDS}/{file}" for file in record.files) if done else "",
                "message": " ".join(" ".join(messages).split()),
            }
        )
    return rows


def odd_sizes(records: Mapping[str, Record]) -> dict[str, str]:
    """Words on each case whose meshes are far from the size of most."""
    sizes = {name: record.size for name, record in records.items() if record.size}
    usual = statistics.median_low(sizes.values()) if sizes else 1
    return {
        name: f"It is {size / usual:.3g} times the size of the median case.{advice(size / usual)}"
        for name, size in sizes.items()
        if not 1 / UNLIKE < size / usual < UNLIKE
    }


def _cell(value: str | float) -> str:
    return spreadsheet_text(value) if isinstance(value, str) else f"{value:.9g}"
