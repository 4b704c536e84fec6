"""Runs the graphs of the passes on a cache."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import onnxruntime as ort

from ortkv._errors import Error
from ortkv._runtime.chunks import rows_that_fit
from ortkv._runtime.feeds import Inputs
from ortkv._runtime.ort.dlpack import Resident
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.overlap import overlapped
from ortkv._runtime.passes.shelves import Temporary
from ortkv._runtime.passes.walk import Arrays, PassChunks, Walk
from ortkv._runtime.results import along, join
from ortkv._runtime.state.store import Store
from ortkv._runtime.worker import Key, Worker, borrow
from ortkv_format.pairs import pass_rows

Progress = Callable[[int, int], None]
# So many chunks' rows run faster together, where the caller leaves the choice open.
_WHOLE_UP_TO = 4


class PassRunner:
    def __init__(self, engine: Engine, inputs: Inputs) -> None:
        assert engine.bundle.manifest.passes is not None
        self._engine, self._inputs, self.passes = engine, inputs, engine.bundle.manifest.passes
        self._rows: int | None = None

    @contextmanager
    def in_chunks_of(self, rows: int) -> Iterator[None]:
        """For checks, since `chunk` counts the entries of a batch where those are independent."""
        self._rows = rows
        try:
            yield
        finally:
            self._rows = None

    def graph(self, number: int) -> str:
        return self.passes.order[number].graph

    def sizes(self, store: Store, arrays: Arrays, chunk: int | None) -> list[int] | None:
        """The rows of a chunk in each group, or None if the queries are to run whole."""
        rows, chunk = pass_rows(self.passes, arrays), chunk or self._rows
        if not all(rows) or (chunk and max(rows) <= chunk):
            return None
        if store.graph != "query":
            if chunk:
                raise Error(
                    "A compressed cache cannot be read in passes. Leave out the chunk size, or "
                    "use the exact cache."
                )
            return None
        if chunk:
            return [int(chunk)] * len(rows)
        sizes = []
        for group, count in zip(self.passes.groups, rows, strict=True):
            entries = int(np.prod(arrays[next(iter(group.axes))].shape)) // count
            per_row = group.bytes_per_entry * max(entries, 1)
            sizes.append(rows_that_fit(per_row, self._engine.device.memory))
        whole = all(n <= _WHOLE_UP_TO * size for n, size in zip(rows, sizes, strict=True))
        return None if whole else sizes

    def run(
        self,
        store: Store,
        arrays: Arrays,
        sizes: Sequence[int],
        options: ort.RunOptions | None,
        progress: Progress | None = None,
        guarded: bool = True,
    ) -> Arrays:
        """The outputs of `query`, on the host."""
        pieces: Arrays = {}
        with Temporary() as shelf:
            walk = Walk(self.passes, arrays, shelf, sizes)
            while each := walk.current:
                chunks = walk.remaining()
                with closing(self.answers(store, chunks, options, guarded)) as answers:
                    for start, results in zip(chunks.starts, answers, strict=True):
                        for name in each.gives:
                            axis = walk.axis(name)
                            _gather(pieces, name, results[name], axis, start, chunks.starts)
                        walk.absorb(results)
                        if progress and each.group is not None:
                            progress(*walk.progress())
                walk.clear_shelf()
        return {
            name: join([pieces[n] for n in names], result.axis) if names[1:] else pieces[names[0]]
            for name, result in self.passes.results.items()
            if (names := result.names)
        }

    def answers(
        self,
        store: Store,
        chunks: PassChunks,
        options: ort.RunOptions | None = None,
        guarded: bool = True,
    ) -> Generator[Arrays, None, None]:
        """The results of each chunk. The graph then gives back its working memory to the next."""
        resident = any(isinstance(array, Resident) for array in chunks.arrays.values())
        yield from overlapped(
            lambda start: self.answer(store, chunks.number, chunks.feeds(start), options, guarded),
            chunks.starts,
            1 if resident else store.device.lanes,
        )
        if len(chunks.starts) > _WHOLE_UP_TO:
            worker, feeds = self._worker(store, chunks.number, chunks.feeds(chunks.starts[-1]))
            worker.release_working_memory(feeds)

    def answer(
        self,
        store: Store,
        number: int,
        feeds: Arrays,
        options: ort.RunOptions | None = None,
        guarded: bool = True,
    ) -> Arrays:
        """What the pass of that number makes of one chunk."""
        worker, feeds = self._worker(store, number, feeds)
        values = worker.run(feeds, options, guarded)
        store.idle.append(worker)
        return values

    def _worker(self, store: Store, number: int, feeds: Arrays) -> tuple[Worker, Arrays]:
        each = self.passes.order[number]
        graph, sums = self._engine.graph(each.graph), (self.passes.sums[i] for i in each.adds)
        fetch = (*each.keeps, *each.gives, *(name for total in sums for name in total.names))
        feeds = self._inputs.conform({n: x for n, x in feeds.items() if n in graph.inputs})
        return borrow(store, Key(graph, frozenset(feeds), fetch, False)), feeds


def _gather(
    pieces: Arrays, name: str, value: np.ndarray, axis: int | None, start: int, starts: range
) -> None:
    """Write a chunk's results straight into an array of the final size."""
    if axis is None:
        pieces[name] = value
        return
    span = value.shape[axis] // min(starts.step, starts.stop - start)
    if start == 0:
        shape = (*value.shape[:axis], span * starts.stop, *value.shape[axis + 1 :])
        pieces[name] = np.empty(shape, value.dtype)
    pieces[name][along(axis, start * span, start * span + value.shape[axis])] = value
