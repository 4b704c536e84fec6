// The controls, and the two lanes' figures.

import { Body } from "./body.js";
import { Field, GRADIENT } from "./field.js";
import { Model } from "./model.js";

const PRESETS = {
  Wing: { length: 0.95, height: 0.4, width: 0.55, pitch: 20 },
  Sphere: { length: 0.6, height: 0.6, width: 0.6, pitch: 0 },
  Airship: { length: 1.1, height: 0.35, width: 0.35, pitch: 0 },
  Dive: { length: 1.1, height: 0.3, width: 0.7, pitch: -30 },
};

const DRAG_PIXELS = 10;

const form = document.querySelector("form");
const show = (id, text) => (document.getElementById(id).textContent = text);
const duration = (ms) => (ms < 1000 ? `${ms.toFixed(0)} ms` : `${(ms / 1000).toFixed(2)} s`);

class Lane {
  constructor(name, body, cells) {
    this.element = document.getElementById(name);
    this.field = new Field(this.element.querySelector("canvas"), body, cells);
    Object.assign(this, { priming: 0, querying: 0, chunks: 0 });
    for (const figure of this.element.querySelectorAll("[data-figure]")) figure.textContent = "–";
    this.element.querySelector("progress").value = 0;
  }

  get share() {
    return this.field.filled / this.field.cells.length;
  }

  /** The time for the whole field, estimated from the chunks so far. */
  get total() {
    return this.priming + this.querying / this.share;
  }

  record({ took, velocity, cacheBytes }) {
    if (velocity) {
      this.querying += took;
      this.field.add(velocity);
      this.#show("chunk", duration(this.querying / ++this.chunks));
      this.#show("points", this.field.filled.toLocaleString("en"));
    } else {
      this.priming = took;
      this.#show("prime", `${duration(took)}, ${(cacheBytes / 1e6).toFixed(1)} MB`);
    }
    this.#show("clock", duration(this.priming + this.querying));
    this.element.querySelector("progress").value = this.share;
  }

  #show(figure, text) {
    this.element.querySelector(`[data-figure=${figure}]`).textContent = text;
  }
}

/** The race on show: its inputs and its lanes. */
export let race = { id: 0 };

const readSettings = () => Object.fromEntries([...new FormData(form)].map(([name, v]) => [name, +v]));

/** Draw the body that the controls describe, and start a race on it unless it is being dragged. */
function update(start) {
  const settings = readSettings();
  for (const slider of form.querySelectorAll("input")) {
    slider.labels[0].querySelector("span").textContent = slider.value + (slider.dataset.unit ?? "");
  }
  for (const button of form.querySelectorAll("button")) {
    const preset = Object.entries(PRESETS[button.textContent]);
    button.ariaPressed = preset.every(([name, value]) => settings[name] === value);
  }
  const body = new Body(settings);
  const { cells, points } = body.grid();
  const job = start ? { anchors: body.anchors(settings.anchors), nose: body.nose, points } : {};
  job.id = race.id + 1;
  const [cached, uncached] = ["cached", "uncached"].map((name) => new Lane(name, body, cells));
  race = { ...job, settings, cached, uncached };
  show("speedup", "–");
  show("difference", "–");
  showStart();
  model.post(job);
}

function showStart() {
  if (!race.points) setState("running", "Let go to run.");
  else setState("running", model.loaded ? "Priming…" : "Downloading the model…");
}

/** Start a race, unless the one on show already has the controls' values. */
function settle() {
  if (!race.points || JSON.stringify(readSettings()) !== JSON.stringify(race.settings)) update(true);
}

function setState(state, text, detail = "") {
  show("detail", detail);
  document.body.dataset.state = state;
  show("status", text);
}

function compare({ cached, uncached }) {
  let largest = 0;
  for (const cell of cached.field.cells.slice(0, Math.min(cached.field.filled, uncached.field.filled))) {
    for (let i = 3 * cell; i < 3 * cell + 3; i++) {
      largest = Math.max(largest, Math.abs(cached.field.velocity[i] - uncached.field.velocity[i]));
    }
  }
  const done = cached.share === 1 && uncached.share === 1;
  show("speedup", `${done ? "" : "≈ "}${(uncached.total / cached.total).toFixed(1)}×`);
  show("difference", largest ? largest.toExponential(1) : String(largest));
  if (done) setState("done", "Done. Change the body to rerun.");
  else setState("running", cached.share === 1 ? "Waiting for the uncached graph…" : "Querying…");
}

const model = new Model({
  onloaded: showStart,
  onslow: () => setState("slow", "The model is taking long to download."),
  onfailure: (text, detail) => setState("failed", text, detail),
  onresult(data) {
    if (data.id !== race.id) return;
    race[data.lane].record(data);
    if (race.cached.chunks && race.uncached.chunks) compare(race);
  },
});
document.getElementById("retry").onclick = () => {
  model.stop();
  update(true);
};

for (const [name, preset] of Object.entries(PRESETS)) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: name });
  button.onclick = () => {
    for (const [key, value] of Object.entries(preset)) form.elements.namedItem(key).value = value;
    update(true);
  };
  document.getElementById("presets").append(button);
}
document.getElementById("scale").style.background = GRADIENT;

// A touch moves a slider at once, though it may turn out to be a scroll. The browser then cancels
// the pointer, and the slider goes back. Until the finger moves sideways, the race goes on.
let touch;
form.onpointerdown = ({ pointerType, target, clientX }) => {
  const onSlider = pointerType === "touch" && target.type === "range";
  touch = onSlider ? { target, value: target.value, clientX, drags: false } : undefined;
};
form.onpointermove = ({ clientX }) => {
  if (touch && Math.abs(clientX - touch.clientX) > DRAG_PIXELS) touch.drags = true;
};
// A slider that is dragged back to where it began reports no change.
form.onpointerup = form.onpointercancel = ({ type }) => {
  if (touch && type === "pointercancel") touch.target.value = touch.value;
  touch = undefined;
  setTimeout(settle);
};
form.oninput = () => (!touch || touch.drags) && update(false);
form.onchange = settle;
update(true);
