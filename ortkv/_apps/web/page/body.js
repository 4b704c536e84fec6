// An ellipsoid, and points on and around it, spread as in the flow model's training.

export const VIEW = { columns: 200, rows: 140, halfWidth: 2, halfHeight: 1.4 };
const EXTENT = 2.2;

export class Body {
  constructor({ length, height, width, pitch }) {
    this.axes = [length, height, width];
    this.pitch = (pitch * Math.PI) / 180;
  }

  contains([x, y, z]) {
    const [cos, sin] = [Math.cos(this.pitch), Math.sin(this.pitch)];
    const [a, b, c] = this.axes;
    return Math.hypot((x * cos - y * sin) / a, (x * sin + y * cos) / b, z / c) < 1;
  }

  /** The anchor inputs, each a list of points. */
  anchors(count) {
    const random = seeded(1);
    const normal = () => Math.sqrt(-2 * Math.log(random())) * Math.cos(2 * Math.PI * random());
    const onShell = (gap) => this.#onShell([normal(), normal(), normal()], gap);
    const inFluid = () => {
      const far = [1, 1, random()].map((scale) => scale * EXTENT * (2 * random() - 1));
      return random() < 0.3 && !this.contains(far) ? far : onShell(-0.3 * Math.log(random()));
    };
    const onSurface = (length) => Array.from({ length }, () => onShell(0));
    return {
      geometry: onSurface(1024),
      supernodes: onSurface(256),
      surface_anchors: onSurface(count),
      volume_anchors: Array.from({ length: count }, inFluid),
    };
  }

  get nose() {
    return this.#onShell([-1, 0, 0], 0);
  }

  /** The view's cells that lie in the fluid, a column at a time, and their centres. */
  grid() {
    const { columns, rows, halfWidth, halfHeight } = VIEW;
    const [cells, points] = [[], []];
    for (let column = 0; column < columns; column++) {
      for (let row = 0; row < rows; row++) {
        const x = halfWidth * ((2 * column + 1) / columns - 1);
        const y = halfHeight * (1 - (2 * row + 1) / rows);
        if (this.contains([x, y, 0])) continue;
        cells.push(row * columns + column);
        points.push([x, y, 0]);
      }
    }
    return { cells, points };
  }

  #onShell(direction, gap) {
    const norm = Math.hypot(...direction);
    const [x, y, z] = direction.map((value, axis) => (value / norm) * (this.axes[axis] + gap));
    const [cos, sin] = [Math.cos(this.pitch), Math.sin(this.pitch)];
    return [x * cos + y * sin, y * cos - x * sin, z];
  }
}

/** Uniform numbers strictly between 0 and 1, from Lehmer's generator. */
function seeded(state) {
  return () => (state = (state * 48271) % 2147483647) / 2147483647;
}
