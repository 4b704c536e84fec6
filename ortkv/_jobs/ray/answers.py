"""The Ray Data pipeline: read on this machine, answer in actors, and return in order."""

import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from ortkv._api.session import Session
from ortkv._errors import Error
from ortkv._jobs.ray.cluster import LOCAL, check_address, connected
from ortkv._runtime.cache import Cache
from ortkv._runtime.chunks import Chunked
from ortkv._runtime.passes.walk import PassChunks

_BLOCK_ROWS = 1 << 16
_BLOCKS_PER_WORKER = 8  # At least, so that workers finish together and a lost block is small.
_READERS = 2
Answers = Generator[dict[str, Any], None, None]


@dataclass(frozen=True)
class Cluster:
    address: str
    workers: int | None = None

    def __post_init__(self) -> None:
        check_address(self.address)

    def answers(
        self, session: Session, cache: Cache, chunked: Chunked, options: Mapping[str, Any]
    ) -> Answers:
        """What `session.query` returns for each chunk. `options` make each actor's session."""
        with self.joined(session, cache, options) as answers:
            yield from answers(chunked)

    @contextmanager
    def joined(
        self, session: Session, cache: Cache, options: Mapping[str, Any]
    ) -> Iterator[Callable[[Chunked | PassChunks], Answers]]:
        """One connection, and one copy of the bundle and cache, for several maps over chunks."""
        with connected(self.address):
            from ortkv._jobs.ray.stages import share_files

            yield partial(self._answers, share_files(session.bundle, cache), options)

    def _answers(
        self, shared: Any, options: Mapping[str, Any], chunked: Chunked | PassChunks
    ) -> Answers:
        import ray

        from ortkv._jobs.ray.stages import unpacked

        done = 0
        try:
            dataset = self._pipeline(shared, chunked, options)
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                for first, block in unpacked(batch).items():
                    if first != done:
                        raise RuntimeError(f"Ray returned chunk {first} in place of {done}")
                    for answer in block:
                        if isinstance(answer, Error):
                            raise answer
                        done += 1
                        yield answer
        except ray.exceptions.RayError as error:
            # An OSError as the cause keeps the run's progress, to resume from.
            reason = str(error).strip().splitlines()[-1]
            raise Error(
                f"The Ray job failed: {reason}\nEvery machine needs this version of ortkv. "
                "The same command resumes the run."
            ) from ConnectionError(error)

    def machines(self) -> float:
        """The cluster's processors, in units of this machine's."""
        if self.address == LOCAL:
            return 1
        with connected(self.address):
            return max(self._count_workers(1, 0) / (os.cpu_count() or 1), 1)

    def _pipeline(
        self, shared: Any, chunked: Chunked | PassChunks, options: Mapping[str, Any]
    ) -> Any:
        import ray.data

        from ortkv._jobs.ray import stages

        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)

        threads, gpus = options.get("threads") or 1, int(options.get("providers") == "cuda")
        count, size = len(chunked.starts), chunked.starts.step
        workers = min(self._count_workers(threads, gpus), count)
        per_block = max(min(_BLOCK_ROWS // size, count // workers // _BLOCKS_PER_WORKER), 1)
        firsts = [{"first": first} for first in range(0, count, per_block)]
        reader: Any = stages.read_block  # Ray's annotations leave out `fn_args`.
        read = ray.data.from_items(firsts, override_num_blocks=len(firsts)).map_batches(
            reader,
            fn_args=(stages.share_queries(chunked), per_block),
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=_READERS),
            num_cpus=0,  # Only this machine has the files, and a head node often offers no CPU.
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        number = chunked.number if isinstance(chunked, PassChunks) else None
        return read.map_batches(
            stages.Answerer,
            fn_constructor_args=(shared, size, number, {**options, "threads": threads}),
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=workers),
            num_cpus=threads,
            num_gpus=gpus,
        )

    def _count_workers(self, threads: int, gpus: int) -> int:
        """Ray waits for ever for an actor that fits nowhere, so count the places first."""
        import ray

        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        needs = {"CPU": threads, **({"GPU": gpus} if gpus else {})}
        room = sum(min(int(has.get(k, 0)) // n for k, n in needs.items()) for has in machines)
        if room == 0:
            each = " and ".join(f"{n} {kind}" for kind, n in needs.items())
            raise Error(
                f"No machine in the Ray cluster has the {each} that a worker needs. "
                "Add one, or change --threads or --device."
            )
        return min(self.workers or room, room)
