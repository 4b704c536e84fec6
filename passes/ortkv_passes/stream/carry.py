"""The pass that turns a graph over a whole signal into one step of it, with its state."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..errors import CompileError
from ..ir import dims
from ..ir.build import op
from ..ir.constants import as_list, integers
from ..ir.dims import Atom, Dim
from ..ir.graph import FLOAT, Graph, Measure, Origin, Tensor, Type
from ..ir.marks import with_length
from ..ir.rewrite import Rewrite
from ..ir.stage import NEW_ROW_COUNT, Stage, known_at
from ..ir.topology import Topology
from ..partition.carried import before_the_batch, read_by
from ..partition.grow import control
from ..partition.work import typical_lengths
from ..program import Carried, Guard, Input, JoinedRows, Output, Part, Program
from . import attention, gathers, moves, padding, scans, windows  # noqa: F401  (they register rules)
from .counts import Count
from .describe import described
from .flow import Clock, Flow, Moment, Step
from .flows import Flows, Unstreamable
from .lengths import Rates
from .refusal import refusal

_END = Atom("the end")  # 1 in the call that ends the stream, and else 0
_STATE = Origin(-1, "the stream", "state")


def carry_state(program: Program) -> Program:
    """Compute only the rows that become final in a step, and keep what later rows will read.

    Conv(Pad(x, 2))  ->  Conv(concat(state, x)), and the state becomes the last 2 rows of that
    """
    if not program.reading.streams:
        return program
    if any(spec.role == "query" for spec in program.inputs):
        raise CompileError("A stream takes anchors and growing inputs, and no other queries.")
    return _Builder(program).built()


class _Builder:
    def __init__(self, program: Program) -> None:
        self._program, self._graph, self._lengths = program, program.graph, program.graph.lengths
        self._specs = [spec for spec in program.inputs if spec.role == "grow"]
        self._wholes = {spec.name: spec.tensors[-1].shape[spec.axis or 0] for spec in self._specs}
        self._counters: dict[Atom, Tensor] = {}
        self._rows: dict[Dim, JoinedRows] = {}  # Inputs of one length share their counts.
        self._inputs = [self._in_steps(s) if s.role == "grow" else s for s in program.inputs]
        self._totals = {
            Atom(f"{spec.name}[{spec.axis}]"): self._rows[self._wholes[spec.name]].old
            for spec in self._specs
        }
        self._flows = Flows(self._graph, self._totals)

    def built(self) -> Program:
        program, graph = self._program, self._graph
        results, rates = self._results(), self._rates()
        order = self._flows.behind([*results.values()])
        old = {dims.leaves(rows.old)[0]: rows.new for rows in self._rows.values()}
        clock = Clock(old, self._totals, rates.shortest)
        end, controls = self._end(results.values(), clock)
        first, step = Moment(graph, clock), Step(graph, clock, end)
        first.run(order)
        step.run(order)
        graph.origin = _STATE
        outputs = [
            _in_step(output, results[output.name], first, step)
            if output.name in results
            else output
            for output in program.outputs
        ]
        carried = {x: Carried(first.kept[key], step.kept[key]) for key, x in step.given.items()}
        for atom, x in self._counters.items():
            carried[x] = Carried(_counter(graph, 0), _counter(graph, step.later(dims.of(atom))))
        program = replace(
            program,
            inputs=self._inputs,
            outputs=outputs,
            guards=[*step.guards, *self._guards(step, end)],
            rows=next(iter(self._rows.values())),
            controls=controls,
            measures=self._measures(),
        )
        needed = read_by(program.roots, carried)
        carried = {x: replace(s, first=before_the_batch(s.first)) for x, s in needed.items()}
        for node in Topology([*program.roots, *(s.next for s in carried.values())]).nodes:
            if not self._totals.keys().isdisjoint(node.atoms):  # as positions under a batch do
                raise refusal(self._program, self._inputs, self._flows, rates, node.outputs[0])
        return described(replace(program, carried=carried), results, order, step, rates)

    def _in_steps(self, spec: Input) -> Input:
        """With tensors for its rows so far, which only describe them, and for a step's rows."""
        graph, whole, axis = self._graph, spec.tensors[-1], spec.axis or 0
        old, new = (Atom(f"{spec.name}[{axis}] {side}") for side in ("anchors", "queries"))
        is_first = whole.shape[axis] not in self._rows
        rows = self._rows.setdefault(whole.shape[axis], JoinedRows(dims.of(old), dims.of(new)))
        kinds = [Type(spec.dtype, with_length(whole.shape, axis, count)) for count in rows]
        earlier = graph.input(spec.name, kinds[0], known_at(Stage.OLD_ROWS))
        given = graph.input(spec.name, kinds[1], whole.causes)
        if is_first:
            # A length, and not a value, so that a GPU need not be asked for it.
            counter = graph.input("counter", Type(FLOAT, (0, rows.old)), earlier.causes)
            graph.declare(old, Measure(counter, 1), earlier.causes)
            graph.declare(new, Measure(given, axis), frozenset([NEW_ROW_COUNT]))
            self._counters[old] = counter
            self._lengths.of_inputs += [old, new]
        return replace(spec, anchors=earlier, queries=given)

    def _measures(self) -> dict[Atom, Measure]:
        """The batch, and other lengths that do not grow, are now read off a step's inputs."""
        pairs = zip(self._program.inputs, self._inputs, strict=True)
        given = {whole.tensors[-1]: spec.tensors[-1] for whole, spec in pairs if spec.is_joined}
        measures = self._graph.measures.items()
        return {
            a: Measure(given[x], axis)
            for a, (x, axis) in measures
            if x in given and a not in self._totals
        }

    def _results(self) -> dict[str, Flow]:
        """The flow of each output, but for those that the anchors alone settle."""
        flows, outputs = (
            self._flows,
            [o for o in self._program.outputs if o.named.stage > Stage.ANCHORS],
        )
        for spec, stepped in zip(
            self._specs, (s for s in self._inputs if s.role == "grow"), strict=True
        ):
            whole, axis = spec.tensors[-1], spec.axis or 0
            flow = flows.add(_input_flow(whole, axis, stepped))
            if flows.time_axes(whole) != [flow.axis] or not {*dims.leaves(flow.length)} <= {
                *self._totals
            }:
                raise CompileError(f"The length of {spec.name!r} is not free, so it cannot stream.")
        for node in Topology(output.named for output in outputs).nodes:
            for x in (x for x in node.outputs if len(flows.time_axes(x)) == 1):
                flows.attempt(x)  # in order, so that no search runs deep
        try:
            found = {output.name: flows.of(output.named) for output in outputs}
            for flow in found.values():  # A runner must be able to count the runs of rows.
                (factors, _), *others = dims.terms(flow.outer)
                if others or not {*factors} <= {*self._lengths.of_inputs}:
                    raise Unstreamable(flow.whole)
        except Unstreamable as error:
            culprit = error.tensor
        else:
            return found
        raise refusal(self._program, self._inputs, flows, self._rates(), culprit)

    def _rates(self) -> Rates:
        rates = Rates(self._wholes, self._lengths.least, typical_lengths(self._program))
        names = {self._rows[whole].old: name for name, whole in self._wholes.items()}
        counters = {dims.leaves(old)[0]: name for old, name in names.items()}
        rates.follow(counters, [*self._flows.equal])
        return rates

    def _end(self, results: Iterable[Flow], clock: Clock) -> tuple[Dim, dict[str, Tensor]]:
        """The control that ends the stream, unless nothing waits for that."""
        trial = Step(self._graph, clock, 1)
        waiting = [flow.length - flow.final.value for flow in results] + [*self._flows.equal]
        checks = self._program.guards or len(clock.old) > 1 or clock.shortest > 1
        if not checks and not any(map(trial.at_the_end, waiting)):
            self._lengths.least[dims.leaves(*clock.old.values())[0]] = 1  # a step has a row
            return 0, {}
        given, value = control(self._graph, "end", 0)
        return self._graph.declare(_END, Measure(value, None), value.causes), {"end": given}

    def _guards(self, step: Step, end: Dim) -> Iterator[Guard]:
        """What the original asks of its lengths, the stream asks of those that it ends with."""
        graph, totals = self._graph, {a: step.later(n) for a, n in step.clock.totals.items()}
        for guard in self._program.guards:  # such as that a table of positions is long enough
            rewrite = Rewrite()
            rewrite.lengths = dict(totals)
            holds = rewrite.run([guard.holds])[0]
            goes_on = op("Equal", integers(graph, end), integers(graph, 0))
            yield replace(guard, holds=op("Or", holds, goes_on) if _waits(guard) else holds)
        differences = [
            (d, f"the lengths at {origin} agree") for d, origin in self._flows.equal.items()
        ]
        for difference, assumes in differences:
            if (excess := step.at_the_end(difference)) != 0:
                yield Guard.on_lengths(graph, "Equal", excess, 0, assumes)
        for atom, total in totals.items():
            if (least := self._lengths.least.get(atom, 1)) > 1:
                assumes = f"{atom} ends with at least {least} rows"
                yield Guard.on_lengths(graph, "GreaterOrEqual", total, end * least, assumes)


def _waits(guard: Guard) -> bool:
    """Whether it may fail on the way and hold in the end. A limit, once passed, stays passed."""
    lengths = [n for x in guard.holds.node.operands for n in as_list(x) or ()]
    is_limit = any((atom := dims.as_atom(n)) and atom.kind in ("min", "max") for n in lengths)
    return guard.holds.on_queries and not is_limit


def _in_step(output: Output, flow: Flow, first: Moment, step: Step) -> Output:
    """Rows that are final before any input come with the first step."""
    rows, final = step.new[flow], flow.final.value
    if first.rows(flow) != 0:
        done = final * dims.minimum(dims.total(map(dims.of, step.clock.old)), 1)
        first.read(flow, done, 0)
        rows = step.read(flow, done, step.rows(flow) + final - done)
    mark = flow.window(0, flow.rows_of(rows))
    return Output(output.name, rows, [Part(rows)], flow.axis if flow.outer == 1 else None, mark)


def _input_flow(whole: Tensor, axis: int, stepped: Input) -> Flow:
    def compute(moment: Moment) -> Tensor:
        return flow.zeros(0) if moment.is_first else stepped.tensors[1]

    flow = Flow(whole, axis, 1, Count(stepped.tensors[0].shape[axis]), compute)
    return flow


def _counter(graph: Graph, count: Dim) -> Tensor:
    return op("ConstantOfShape", integers(graph, [0, count]))
