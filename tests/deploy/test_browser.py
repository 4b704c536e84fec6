"""The JavaScript runner and its page, in headless Chromium (on PATH, or named by CHROMIUM)."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from deploy_cases import NAMES, Case, assert_agree, case
from stream_cases import STREAMS, assert_streamed, compiled, stream_case
from support.graphs import Compiled, graph

import ortkv
from ortkv._apps.demo import flow
from ortkv._apps.web import npm
from ortkv._apps.web.server import Server
from ortkv_passes.lower import tiles
from tools.graphs.oracle import random_feeds
from tools.graphs.searches import EXPANDED, NEAREST, search_model

pytestmark = pytest.mark.slow

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
WINDOWED = """
    n = Shape<start=1, end=2>(x)  length = Squeeze(n)  j = Range(s0, length, s1)
    i = Unsqueeze(j, i1)  d = Sub(i, j)  past = GreaterOrEqual(d, s0)  near = Less(d, s4)
    shown = And(past, near)  k = MatMul(x, w0)  v = MatMul(x, w1)  t = Transpose<perm=[0,2,1]>(k)
    s = MatMul(x, t)  m = Where(shown, s, hidden)  p = Softmax(m)  y = MatMul(p, v)
"""
PRELUDE = """
const ort = await import("/onnxruntime/ort.wasm.min.mjs");
const { Session } = await import("/runner/ortkv.js");
ort.env.wasm.numThreads = 1;
const each = (values, f) => Object.fromEntries(Object.entries(values).map(([k, v]) => [k, f(v)]));
const tensors = (feeds) => each(feeds, (t) => new ort.Tensor(t.type, t.data, t.dims));
const plain = (outputs) =>
  each(outputs, ({ type, data, dims }) => ({ type, dims, data: Array.from(data, Number) }));
const refusal = (promise) => promise.then(() => "no error", String);
const steps = async (cache, calls) => {
  const answers = [];
  for (const feeds of calls) answers.push(plain(await session.step(cache, feeds)));
  return answers;
};
const finish = async (cache, calls) =>
  [...(await steps(cache, calls)), plain(await session.flush(cache))];
const session = await Session.load(ort, "/bundle");
const [anchors, ...calls] = given.map(tensors);
"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "Install Chromium, or name a browser in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(180_000)
        yield context.new_page()


@pytest.fixture(scope="module")
def evaluate(browser):
    """Runs a script on a case. One page serves all, since compiling WebAssembly takes seconds."""

    def evaluate(given, script, calls=None, bundle=None, cache=None):
        files = {f"/bundle/{f.name}": f for f in (bundle or given.bundle.folder).iterdir()}
        server.files |= files | {"/cache": cache}
        feeds = [
            {
                n: {"type": a.dtype.name, "dims": a.shape, "data": a.ravel().tolist()}
                for n, a in f.items()
            }
            for f in (given.anchors, *(calls or given.calls))
        ]
        code = f"async (text) => {{ const given = JSON.parse(text); {PRELUDE} {script} }}"
        return page.evaluate(code, json.dumps(feeds))

    with Server(0, {"onnxruntime": npm.onnxruntime_web()}) as server, browser.new_page() as page:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            page.goto(f"{server.url}page/style.css")
            yield evaluate
        finally:
            server.shutdown()


def arrays(answers):
    return [
        {n: np.array(t["data"], t["type"]).reshape(t["dims"]) for n, t in outputs.items()}
        for outputs in answers
    ]


@pytest.mark.parametrize("name", NAMES)
def test_the_runner_gives_the_right_answers(evaluate, name):
    given = case(name)
    chunk = 3 if given.bundle.manifest.chunking.exact else "undefined"
    script = f"""
        let cache = await session.prime(anchors), answers = [];
        for (const [index, feeds] of calls.entries()) {{
          const shrinks = index === {json.dumps(given.compressed_at)};
          if (shrinks) cache = await session.compress(cache, feeds);
          const outputs = await session.query(cache, feeds, {{ chunk: {chunk} }});
          answers.push(plain({"await session.step(cache, feeds)" if given.grows else "outputs"}));
        }}
        return answers;
    """
    assert_agree(arrays(evaluate(given, script)), given.expected)


@pytest.mark.parametrize("name", ["merged", "halved", "evicted"])
def test_it_loads_a_cache_that_python_compressed(evaluate, name, tmp_path):
    given = case(name)
    session, first = ortkv.Session(given.bundle, threads=1), given.compressed_at
    cache = session.prime(given.anchors)
    for feeds in given.calls[:first]:
        session.step(cache, feeds)
    sample = given.calls[first] if given.grows else None
    session.compress(cache, "stored", sample=sample).save(tmp_path / "cache")
    script = f"""
        const cache = session.loadCache(await (await fetch("/cache")).arrayBuffer()), answers = [];
        for (const feeds of calls) {{
          answers.push(plain(await session.{"step" if given.grows else "query"}(cache, feeds)));
        }}
        return answers;
    """
    answers = evaluate(given, script, given.calls[first:], cache=tmp_path / "cache")
    assert_agree(arrays(answers), given.expected[first:])


@pytest.mark.parametrize(("name", "message"), [("field", "stores no"), ("observed", "`sample`")])
def test_compressing_says_what_it_lacks(evaluate, name, message):
    script = "return refusal(session.compress(await session.prime(anchors)));"
    assert message in evaluate(case(name), script)


def test_the_default_target_runs_too(evaluate):
    given = case("flow", "onnxruntime")
    script = "return [plain(await session.query(await session.prime(anchors), calls[0]))];"
    assert_agree(arrays(evaluate(given, script)), given.expected)


def test_a_stream_yields_the_queries_rows(evaluate):
    given = case("field")
    script = """
        const parts = [], cache = await session.prime(anchors);
        for await (const part of session.stream(cache, calls[0], { chunk: 8 })) parts.push(part);
        return parts.map(({ outputs }) => plain(outputs));
    """
    first, second = arrays(evaluate(given, script))
    joined, probed = given.expected[0]["joined"], given.expected[0]["probed"]
    expected = [{"joined": joined[:, 5:13], "probed": probed}, {"joined": joined[:, 13:]}]
    assert [first.keys(), second.keys()] == [part.keys() for part in expected]
    assert_agree([first, second], expected)


def test_a_fork_steps_on_its_own_and_last_gives_one_row(evaluate):
    given = case("causal")
    script = """
        const cache = await session.prime();
        const last = await session.step(cache, calls[0], { last: true });
        await session.step(cache.fork(), calls[3]);
        return [last, await session.step(cache, calls[1])].map(plain);
    """
    expected = [{"y": given.expected[0]["y"][:, -1:]}, given.expected[1]]
    assert_agree(arrays(evaluate(given, script)), expected)


def test_a_broken_guard_raises_and_leaves_the_cache_usable(evaluate):
    given = case("guarded")
    script = """
        const cache = await session.prime(anchors);
        const message = await refusal(session.query(cache, calls[0]));
        return [message, plain(await session.query(cache, calls[1]))];
    """
    calls = [{"rows": 1e5 * given.calls[0]["rows"]}, given.calls[0]]
    message, outputs = evaluate(given, script, calls)
    assert message.startswith("GuardError")
    assert_agree(arrays([outputs]), given.expected)


@pytest.mark.parametrize(
    ("name", "change", "options", "message"),
    [
        ("field", lambda f: {n: a[:1] for n, a in f.items()}, "{}", "must have [2,"),
        ("field", lambda f: {"points": f["points"]}, "{}", "Missing input 'probes'"),
        ("field", lambda f: f | {"typo": f["points"]}, "{}", "'typo' is not an input"),
        ("field", lambda f: f | {"points": f["points"].astype(float)}, "{}", "of float32"),
        ("field", dict, "{ chunk: 0 }", "from 1 up"),
        ("coupled", dict, "{ chunk: 2 }", "could change the result"),
    ],
)
def test_the_runner_refuses_bad_calls(evaluate, name, change, options, message):
    given = case(name)
    script = f"return refusal(session.query(await session.prime(anchors), calls[0], {options}));"
    assert message in evaluate(given, script, [change(given.calls[0])])


def test_the_runner_refuses_a_damaged_file(evaluate, tmp_path):
    given = case("flow")
    weights = given.bundle.save(tmp_path / "bundle") / "weights.bin"
    weights.write_bytes(weights.read_bytes()[::-1])
    message = evaluate(given, "return refusal(session.prime(anchors));", bundle=weights.parent)
    assert "weights.bin is damaged" in message


@pytest.mark.parametrize("name", ["exact", "keep", "stored_float16"])
def test_it_steps_on_from_a_cache_of_format_1(evaluate, name, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format1/grow.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    bundle = ortkv.Bundle.load(tmp_path / (name if "stored" in name else "exact") / "bundle")
    given = Case(bundle, {}, [dict(np.load(tmp_path / "call1.npz"))], [])
    script = """
        const cache = session.loadCache(await (await fetch("/cache")).arrayBuffer());
        return [plain(await session.step(cache, calls[0]))];
    """
    answers = evaluate(given, script, cache=tmp_path / name / "cache.safetensors")
    assert_agree(arrays(answers), [dict(np.load(tmp_path / name / "answers0.npz"))])


def test_the_runner_refuses_a_mask_that_would_broadcast(evaluate):
    script = """
        session.manifest.inputs[0].columns = 2;
        return refusal(session.step(await session.prime(), calls[0]));
    """
    feeds = {"x": case("causal").calls[0]["x"][:, :3]}
    assert "must have 3 columns on axis 2" in evaluate(case("causal"), script, [feeds])


def test_the_runner_refuses_an_unknown_update(evaluate):
    script = """
        const manifest = structuredClone(session.manifest);
        manifest.cache[0].update = "window";
        const bytes = new TextEncoder().encode(JSON.stringify(manifest));
        return refusal(Session.load(ort, async () => bytes));
    """
    assert "does not know the update 'window'" in evaluate(case("causal"), script)


@pytest.mark.parametrize("kind", ["passes", "tiles"])
def test_passes_are_ignored_and_tiles_loop(evaluate, kind, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 100_000)
    if kind == "passes":
        model = graph(
            "k = MatMul(a, w0)  m = ReduceMax(k, i1)  h = Mul(q, m)  y = Softmax<axis=1>(h)"
        )
        made = Compiled(model, target="portable")
        assert made.manifest.passes
    else:
        made = Compiled(search_model(EXPANDED + NEAREST, k=2), query=["c", "p"], target="portable")
        assert "Loop" in made.operators("query")
    feeds = random_feeds(made.model, A=4, B=2, Q=11, N=3000)
    anchors, queries = made.session.partition(feeds)
    script = """
        const outputs = await session.query(await session.prime(anchors), calls[0]);
        return [plain(outputs)];
    """
    names = [output.name for output in made.manifest.outputs]
    expected = dict(zip(names, made.original.run(None, feeds), strict=True))
    assert_agree(arrays(evaluate(Case(made.bundle, anchors, [queries], []), script)), [expected])


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_gives_the_rows_that_python_does_at_each_step(evaluate, name):
    given, session = stream_case(name), compiled(name).session
    empty = {key: rows[:, :, :0] for key, rows in given.calls[0].items()}
    calls, cache = [empty, *given.calls[:2], empty, *given.calls[2:]], session.prime(given.anchors)
    answers = arrays(evaluate(given, "return finish(await session.prime(anchors), calls);", calls))
    assert_streamed(given, answers)
    python = [*(session.step(cache, feeds) for feeds in calls), session.flush(cache)]
    assert [outputs["y"].shape for outputs in answers] == [outputs["y"].shape for outputs in python]


@pytest.mark.parametrize("name", ["two rates", "a speaker", "folded into the batch"])
def test_a_long_step_runs_as_several(evaluate, name):
    script = """
        session.manifest.stream.most_periods = 1;
        return finish(await session.prime(anchors), calls);
    """
    assert_streamed(stream_case(name), arrays(evaluate(stream_case(name), script)))


def test_forks_queries_and_failed_steps_leave_a_stream_alone(evaluate):
    given = stream_case("a speaker")
    script = """
        const cache = await session.prime(anchors), wrong = calls.pop();
        const first = await steps(cache, calls.slice(0, 3));
        const forked = await finish(cache.fork(), calls.slice(3));
        const asked = plain(await session.query(cache, calls[4]));
        const last = plain(await session.step(cache.fork(), calls[4], { last: true }));
        const messages = [await refusal(session.step(cache, wrong))];

        // The graph fails in the second piece of a long step.
        session.manifest.stream.most_periods = 1;
        const graph = await session.open("query"), run = graph.run.bind(graph);
        let runs = 0;
        graph.run = (feeds) => (++runs === 2 ? Promise.reject(Error("no memory")) : run(feeds));
        messages.push(await refusal(session.step(cache, calls[4])));

        const both = cache.fork(), stepping = session.step(both, calls[3]);
        messages.push(await refusal(session.flush(both)));
        await stepping;
        return [first, forked, await finish(cache, calls.slice(3)), [asked, last], messages];
    """
    *answers, messages = evaluate(given, script, [*given.calls, {"x": given.calls[0]["x"][:1]}])
    first, forked, rest, (asked, last) = map(arrays, answers)
    assert_streamed(given, first + forked)
    assert_streamed(given, first + rest)
    assert_agree([last], [{"y": asked["y"][:, :, -1:]}])
    for message, part in zip(messages, ["must have [3,", "no memory", "overlapped"], strict=True):
        assert part in message


def test_a_short_stream_goes_on_and_a_flushed_one_has_ended(evaluate):
    given = stream_case("reflected")
    script = """
        const cache = await session.prime(), before = plain(await session.flush(cache));
        const first = await steps(cache, calls.slice(0, 2));
        const messages = [await refusal(session.flush(cache))];
        const rest = await finish(cache, calls.slice(2));
        messages.push(await refusal(session.step(cache.fork(), calls[0])));
        return [before, [...first, ...rest, plain(await session.flush(cache))], messages];
    """
    before, answers, (short, ended) = evaluate(given, script)
    assert_streamed(given, arrays(answers))
    assert before["y"]["dims"][2] == 0 and "needs at least 4" in short and "has ended" in ended


def test_inputs_that_end_out_of_step_are_refused(evaluate):
    script = """
        const cache = await session.prime(), first = await steps(cache, calls.slice(0, 5));
        const message = await refusal(session.flush(cache));
        return [message, [...first, ...(await finish(cache, calls.slice(5)))]];
    """
    message, answers = evaluate(stream_case("two rates"), script)
    assert "The original model may not take 6 rows" in message
    assert_streamed(stream_case("two rates"), arrays(answers))


@pytest.mark.parametrize("flushed", [False, True])
def test_it_goes_on_with_a_stream_that_python_saved(evaluate, flushed, tmp_path):
    given, session = stream_case("a speaker"), compiled("a speaker").session
    cache = session.prime(given.anchors)
    first = [session.step(cache, feeds) for feeds in given.calls[:3]]
    if flushed:
        session.flush(cache)
    cache.save(tmp_path / "cache")
    script = """
        const cache = session.loadCache(await (await fetch("/cache")).arrayBuffer());
        return finish(cache, calls.slice(3)).catch(String);
    """
    answers = evaluate(given, script, cache=tmp_path / "cache")
    if flushed:
        assert "has ended" in answers
    else:
        assert_streamed(given, first + arrays(answers))


@pytest.mark.parametrize("name", ["causal", "evicted", "t5"])
def test_flush_gives_a_decoder_no_rows_and_lets_it_go_on(evaluate, name):
    given = case(name)
    script = f"""
        let cache = await session.prime(anchors);
        const first = await steps(cache, calls.slice(0, 1));
        if ({json.dumps(given.compressed_at)}) cache = await session.compress(cache, calls[1]);
        return [plain(await session.flush(cache)), ...first, ...await steps(cache, calls.slice(1))];
    """
    none, *answers = arrays(evaluate(given, script))
    assert_agree(answers, given.expected)
    assert none
    for key, rows in none.items():
        assert rows.shape == answers[0][key].take([], 1).shape


@pytest.mark.parametrize("name", ["two delays", "chunks"])
def test_a_stream_stays_flat_and_counts_rows_up_to_its_limit(evaluate, name):
    """These models repeat themselves, so moving the counter on must change no answer."""
    given = stream_case(name)
    script = """
        const cache = await session.prime(), sizes = [];
        for (let pass = 0; pass < 20; pass++) sizes.push((await steps(cache, calls), cache.nbytes));
        const late = cache.fork(), length = 2 ** 31 - 28;
        const { name } = session.manifest.cache.find(({ shape }) => shape[0] === 0);
        const counter = new ort.Tensor("float32", [], [0, length]);
        Object.assign(late, { length, tensors: { ...late.tensors, [name]: counter } });
        const answers = await steps(late, calls);
        const message = await refusal(session.step(late, calls.at(-1)));
        answers.push(plain(await session.flush(late)));
        return [sizes, message, answers, await finish(cache, calls)];
    """
    sizes, message, late, early = evaluate(given, script)
    assert len(set(sizes)) == 1 and "cannot count more than 2147483647 rows" in message
    joined = np.concatenate([outputs["y"] for outputs in arrays(early)], 2)
    assert_streamed(Case(given.bundle, {}, [], [{"y": joined}]), arrays(late))


@pytest.mark.parametrize("start", ["primed", "loaded", "compressed"])
def test_a_decoder_keeps_only_its_window(evaluate, start, tmp_path):
    model = graph(WINDOWED, "float[B,T,8] x", hidden=-np.inf)
    made, feeds = Compiled(model, grow={"x": 1}, target="portable"), random_feeds(model, B=2, T=30)
    bundle = made.bundle.with_compression(ortkv.Compression(1, "uniform", merge=False))
    calls = [{"x": x} for x in np.split(feeds["x"], [2, 11, 12, 20], 1)]
    session = ortkv.Session(bundle, threads=1)
    cache = session.prime()
    for call in calls[:2]:
        session.step(cache, call)
    cache.save(tmp_path / "cache")
    script = f"""
        let cache = await session.prime();
        const first = await steps(cache, calls.slice(0, 2)), start = "{start}";
        const saved = await (await fetch("/cache")).arrayBuffer();
        if (start === "loaded") cache = session.loadCache(saved);
        if (start === "compressed") cache = await session.compress(cache, calls[2]);
        const before = cache.nbytes;
        return [[...first, ...(await finish(cache, calls.slice(2)))], cache.nbytes - before];
    """
    answers, growth = evaluate(Case(bundle, {}, calls, []), script, cache=tmp_path / "cache")
    joined = np.concatenate([outputs["y"] for outputs in arrays(answers)], 1)
    assert_agree([{"y": joined}], [{"y": made.original.run(None, feeds)[0]}])
    assert bundle.manifest.window and (growth == 0) == (start != "compressed")


@pytest.fixture
def phone(browser):
    """A touch screen and the page's address. The worker cannot start: it has no ONNX Runtime."""
    screen = {"viewport": {"width": 320, "height": 568}, "has_touch": True, "is_mobile": True}
    with Server(0, {}) as server, browser.new_context(**screen) as context:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield context.new_page(), server.url
        finally:
            server.shutdown()


def is_in_view(locator):
    return locator.evaluate("""(element) => {
        const { top, bottom, left, right } = element.getBoundingClientRect();
        return top >= 0 && bottom <= innerHeight && left >= 0 && right <= 320 && bottom > top;
    }""")


def test_a_failure_stays_in_view_and_the_legend_holds_on_a_phone(phone):
    page, url = phone
    page.context.route("**/field.js", lambda route: route.abort(), times=1)
    page.goto(url)
    page.get_by_text("Part of this page could not be downloaded").wait_for()
    page.get_by_role("button", name="Try again").click()
    failure = page.get_by_text("worker could not start")
    failure.wait_for()
    assert is_in_view(failure) and is_in_view(page.locator("#retry"))
    page.get_by_role("button", name="Dive").click()
    failure.wait_for()
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert is_in_view(failure)
    legend = page.locator(".legend span").all()
    assert all(map(is_in_view, legend))
    assert np.ptp([(box := s.bounding_box())["y"] + box["height"] / 2 for s in legend]) < 1


def test_a_swipe_over_a_slider_scrolls_and_a_drag_moves_it(phone):
    page, url = phone
    page.goto(url)
    page.wait_for_selector("[data-state=failed]")
    slider, screen = page.get_by_label("Pitch"), page.context.new_cdp_session(page)

    def swipe(right, down):
        slider.evaluate("slider => slider.scrollIntoView({ block: 'center' })")
        box, before = slider.bounding_box(), page.evaluate("scrollY")
        for step, kind in enumerate(["touchStart", *8 * ["touchMove"], "touchEnd"]):
            point = {"x": box["x"] + 20 + step * right, "y": box["y"] + 8 + step * down}
            points = [point] * (kind != "touchEnd")
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        return slider.input_value() != "20", page.evaluate("scrollY") - before > 30

    assert swipe(5, 0) == (True, False)
    slider.fill("20")
    page.wait_for_selector("[data-state=failed]")
    assert swipe(1, -15) == (False, True)


def test_the_page_fills_both_fields_with_the_originals_numbers(page, tmp_path):
    """Set ORTKV_SCREENSHOT to keep the picture."""
    problems = []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    command = [sys.executable, "-m", "ortkv", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.context.route("**/weights.bin", lambda route: route.abort(), times=1)
            page.goto(server.stdout.readline().split()[1])
            page.wait_for_selector("[data-state=failed]")
            assert page.locator("#status").inner_text().startswith("The model could not be loaded")
            assert "weights.bin: the connection failed" in page.locator("#detail").text_content()
            problems.clear()
            page.get_by_role("button", name="Try again").click()
            page.get_by_role("button", name="Dive").click()
            page.get_by_label("Pitch").fill("-18")
            page.get_by_label("Anchors").fill("256")
            page.wait_for_function(
                "document.querySelector('#cached progress').value > 0"
                " || document.body.dataset.state == 'failed'"
            )
            assert page.locator("#uncached progress").evaluate("bar => bar.value") < 1
            page.wait_for_selector("body:not([data-state=running])")
            page.screenshot(path=os.environ.get("ORTKV_SCREENSHOT", tmp_path / "page.png"))
            shown = page.evaluate("""async () => {
                const { race } = await import("/page/main.js");
                const velocity = ({ field }) =>
                  field.cells.map((cell) => [...field.velocity.subarray(3 * cell, 3 * cell + 3)]);
                const lanes = [race.cached, race.uncached].map(velocity);
                return JSON.stringify([race.anchors, race.points, ...lanes]);
            }""")
        finally:
            server.send_signal(signal.SIGTERM)
    assert (server.returncode, problems) == (0, [])
    assert page.locator("#status").inner_text().startswith("Done")
    assert page.locator("#speedup").inner_text()[0].isdigit()

    anchors, points, *lanes = json.loads(shown)
    feeds = anchors | {"surface_queries": anchors["geometry"][:1], "volume_queries": points}
    feeds = {name: np.array([rows], np.float32) for name, rows in feeds.items()}
    assert feeds["volume_anchors"].shape == (1, 256, 3)
    (expected,) = onnxruntime.InferenceSession(flow.MODEL).run(["velocity"], feeds)
    drawn = [{"velocity": np.array([lane], np.float32)} for lane in lanes]
    assert_agree(drawn, 2 * [{"velocity": expected}])
    # The page's points must describe the body that its controls show.
    exact = flow.Body((1.1, 0.3, 0.7), -18).velocity(feeds["volume_queries"])
    assert flow.relative_l2(expected, exact) < 0.02
