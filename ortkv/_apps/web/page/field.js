// One canvas: the speed as colour, streamlines through what is known so far, and the body.

import { VIEW } from "./body.js";

const SPEEDS = [0.5, 1.5];
const COLOURS = [
  [16, 42, 99],
  [44, 112, 182],
  [150, 198, 226],
  [247, 245, 238],
  [250, 186, 120],
  [222, 88, 52],
  [128, 16, 38],
];
const STREAMLINES = 23;
const { columns, rows, halfWidth } = VIEW;

export const GRADIENT = `linear-gradient(90deg, ${COLOURS.map((colour) => `rgb(${colour})`)})`;

export class Field {
  constructor(canvas, body, cells = []) {
    Object.assign(this, { canvas, body, cells, filled: 0 });
    this.velocity = new Float32Array(3 * columns * rows).fill(NaN);
    this.image = new ImageData(columns, rows);
    this.draw();
  }

  /** Take the velocities of the next cells. */
  add(values) {
    for (let i = 0; i < values.length; i += 3) {
      const cell = this.cells[this.filled++];
      const velocity = values.subarray(i, i + 3);
      this.velocity.set(velocity, 3 * cell);
      const pixel = [...colour(Math.hypot(...velocity)), 255];
      this.image.data.set(pixel, 4 * cell);
      // Colour the neighbours inside the body too, so that its outline hides the grid's steps.
      for (const other of [cell - 1, cell + 1, cell - columns, cell + columns]) {
        if (this.#inBody(other)) this.image.data.set(pixel, 4 * other);
      }
    }
    this.draw();
  }

  draw() {
    const { canvas, body } = this;
    const pen = canvas.getContext("2d");
    const small = new OffscreenCanvas(columns, rows);
    small.getContext("2d").putImageData(this.image, 0, 0);
    pen.reset();
    pen.scale(canvas.width / columns, canvas.height / rows);
    pen.drawImage(small, 0, 0);

    pen.beginPath();
    for (let line = 0; line < STREAMLINES; line++) this.#trace(pen, ((line + 0.5) * rows) / STREAMLINES);
    Object.assign(pen, { lineWidth: 0.28, strokeStyle: "rgb(24 30 46 / 55%)" });
    pen.stroke();

    const [a, b] = body.axes.map((length) => (length * columns) / (2 * halfWidth));
    const shade = pen.createLinearGradient(0, rows / 2 - a, 0, rows / 2 + a);
    shade.addColorStop(0, "#8691a8");
    shade.addColorStop(1, "#2b3242");
    pen.beginPath();
    pen.ellipse(columns / 2, rows / 2, a, b, body.pitch, 0, 2 * Math.PI);
    Object.assign(pen, { fillStyle: shade, lineWidth: 0.5, strokeStyle: "#1c202a" });
    pen.fill();
    pen.stroke();
  }

  #inBody(cell) {
    const scale = (2 * halfWidth) / columns;
    const [column, row] = [(cell % columns) + 0.5, Math.floor(cell / columns) + 0.5];
    return this.body.contains([(column - columns / 2) * scale, (rows / 2 - row) * scale, 0]);
  }

  /** Follow the flow from the left edge, until it leaves the cells that are known. */
  #trace(pen, y) {
    pen.moveTo(0, y);
    for (let x = 0, step = 0; x < columns && y > 0 && y < rows && step < 4 * columns; step++) {
      const cell = Math.floor(y) * columns + Math.floor(x);
      const [u, v] = this.velocity.subarray(3 * cell, 3 * cell + 2);
      const speed = Math.hypot(u, v);
      if (!speed) return;
      pen.lineTo((x += (0.5 * u) / speed), (y -= (0.5 * v) / speed));
    }
  }
}

function colour(speed) {
  const share = Math.min(Math.max((speed - SPEEDS[0]) / (SPEEDS[1] - SPEEDS[0]), 0), 0.9999);
  const place = share * (COLOURS.length - 1);
  const [below, above] = COLOURS.slice(Math.floor(place));
  return below.map((value, channel) => value + (above[channel] - value) * (place % 1));
}
