// The page's side of the worker: starts it, and starts another after one has failed.

const SLOW_MS = 20_000;
const ADVICE = "Check that the server is still running, and try again.";

export class Model {
  #worker;
  #timer;
  loaded = false;

  /** The handlers are `onloaded()`, `onslow()`, `onresult(data)` and `onfailure(text, detail)`. */
  constructor(handlers) {
    Object.assign(this, handlers);
  }

  post(job) {
    if (!this.#worker && job.points) this.#start();
    this.#worker?.postMessage(job);
  }

  stop() {
    clearTimeout(this.#timer);
    this.#worker?.terminate();
    this.#worker = undefined;
    this.loaded = false;
  }

  #start() {
    try {
      this.#worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
    } catch (error) {
      return this.#fail("This browser does not let the page start a worker.", String(error));
    }
    this.#timer = setTimeout(this.onslow, SLOW_MS);
    this.#worker.onerror = ({ message }) =>
      this.#fail(
        `The model's worker ${this.loaded ? "stopped" : "could not start"}. ${ADVICE}`,
        message || "worker.js, or a module that it imports, could not be loaded.",
      );
    this.#worker.onmessage = ({ data }) => {
      if (data.loaded === false) return this.#fail(`The model could not be loaded. ${ADVICE}`, data.error);
      if (data.error) return this.#fail("The model failed while it ran.", data.error);
      if (!data.loaded) return this.onresult(data);
      clearTimeout(this.#timer);
      this.loaded = true;
      this.onloaded();
    };
  }

  #fail(text, detail) {
    this.stop();
    this.onfailure(text, detail);
  }
}
