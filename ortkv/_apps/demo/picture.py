"""Draw the predicted flow, the exact flow and their difference, side by side."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ortkv._apps.demo.flow import Plane, relative_l2

Colours = list[tuple[int, int, int]]

_SLOW_TO_FAST = [(16, 42, 99), (44, 112, 182), (150, 198, 226), (247, 245, 238)]
_SLOW_TO_FAST += [(250, 186, 120), (222, 88, 52), (128, 16, 38)]
_SMALL_TO_LARGE = [(14, 12, 36), (78, 26, 112), (176, 54, 110), (246, 132, 66), (252, 240, 170)]
_SPEEDS = (0.5, 1.5)
_INK, _FAINT_INK, _BODY = (28, 32, 42), (98, 105, 120), (84, 91, 106)

# Sizes are in pixels of a canvas that is halved at the end, which smooths the lines.
_PANEL_WIDTH, _MARGIN, _HEADER, _FOOTER = 960, 48, 216, 170


def draw_flow(plane: Plane, velocity: np.ndarray, caption: str = "") -> Image.Image:
    """A picture of `velocity`, the model's output at `plane.points`. Save it with `.save(path)`."""
    truth = plane.body.velocity(plane.points)
    predicted, exact = plane.on_grid(velocity), plane.on_grid(truth)
    error = 100 * np.linalg.norm(predicted - exact, axis=-1)
    errors = (0.0, max(1.0, float(np.ceil(np.percentile(error, 99.9)))))
    panels = {
        "Predicted by AB-UPT": _flow_panel(plane, predicted),
        "Exact solution": _flow_panel(plane, exact),
        f"Error: {relative_l2(velocity, truth):.2%} relative L2": _panel(
            plane, _colour(error, errors, _SMALL_TO_LARGE), []
        ),
    }

    step, height = _PANEL_WIDTH + _MARGIN, _panel_size(plane)[1]
    canvas = Image.new("RGB", (3 * step + _MARGIN, _HEADER + height + _FOOTER), "white")
    _write(canvas, (_MARGIN, 34), "Potential flow around an ellipsoid", 50)
    caption = caption or f"{truth.shape[1]:,} query points on the plane z = 0"
    _write(canvas, (_MARGIN, 98), caption, 30, _FAINT_INK)
    for index, (title, panel) in enumerate(panels.items()):
        _write(canvas, (_MARGIN + index * step, _HEADER - 52), title, 36)
        canvas.paste(panel, (_MARGIN + index * step, _HEADER))
    top = _HEADER + height + 28
    speed_label, error_label = "speed / free-stream speed", "velocity error, % of free-stream speed"
    _colour_bar(canvas, (_MARGIN + step // 2, top), _SPEEDS, _SLOW_TO_FAST, speed_label)
    _colour_bar(canvas, (_MARGIN + 2 * step, top), errors, _SMALL_TO_LARGE, error_label)
    return canvas.reduce(2)


def _flow_panel(plane: Plane, field: np.ndarray) -> Image.Image:
    speed = _colour(np.linalg.norm(field, axis=-1), _SPEEDS, _SLOW_TO_FAST)
    return _panel(plane, speed, _streamlines(plane, field))


def _panel(plane: Plane, colours: Image.Image, lines: list[np.ndarray]) -> Image.Image:
    size = _panel_size(plane)
    panel = colours.resize(size, Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(panel, "RGBA")
    for line in lines:
        pen.line(_pixels(plane, line, size).ravel().tolist(), fill=(*_INK, 130), width=2)
    angles = np.linspace(0, 2 * np.pi, 240)
    outline = np.stack([np.cos(angles), np.sin(angles)], -1) * plane.body.semi_axes[:2]
    outline = _pixels(plane, outline @ plane.body.frame[:2, :2], size).ravel().tolist()
    pen.polygon(outline, fill=_BODY)
    pen.line(outline, fill=_INK, width=6, joint="curve")
    pen.rectangle((0, 0, size[0] - 1, size[1] - 1), outline=_FAINT_INK, width=2)
    return panel


def _streamlines(plane: Plane, field: np.ndarray, count: int = 24) -> list[np.ndarray]:
    """Follow the field from the left edge, in steps of equal length."""
    last = np.array(field.shape[1::-1]) - 1
    heights = np.linspace(-plane.half_height, plane.half_height, count + 2)[1:-1]
    path = [np.stack([np.full(count, -plane.half_width), heights], -1)]
    for _ in range(1000):
        column, row = np.clip(_pixels(plane, path[-1], last).round(), 0, last).astype(int).T
        direction = np.nan_to_num(field[row, column, :2])
        speed = np.linalg.norm(direction, axis=-1, keepdims=True)
        path.append(path[-1] + 0.0025 * plane.half_width * direction / np.maximum(speed, 1e-6))
    return list(np.stack(path, axis=1)[:, ::5])


def _panel_size(plane: Plane) -> tuple[int, int]:
    return _PANEL_WIDTH, round(_PANEL_WIDTH * plane.half_height / plane.half_width)


def _pixels(plane: Plane, points: np.ndarray, size: tuple[int, int] | np.ndarray) -> np.ndarray:
    return (points / (plane.half_width, -plane.half_height) + 1) / 2 * size


def _colour(values: np.ndarray, limits: tuple[float, float], colours: Colours) -> Image.Image:
    stops = np.linspace(*limits, len(colours))
    channels = [np.interp(values, stops, channel) for channel in zip(*colours, strict=True)]
    return Image.fromarray(np.stack(channels, -1).round().astype(np.uint8))


def _colour_bar(
    canvas: Image.Image,
    corner: tuple[int, int],
    limits: tuple[float, float],
    colours: Colours,
    label: str,
) -> None:
    left, top = corner
    ramp = np.tile(np.linspace(*limits, _PANEL_WIDTH), (24, 1))
    canvas.paste(_colour(ramp, limits, colours), corner)
    for index, tick in enumerate(np.linspace(*limits, 5)):
        position = (left + index * _PANEL_WIDTH // 4, top + 32)
        _write(canvas, position, f"{tick:g}", 26, _FAINT_INK, anchor="lmmmr"[index] + "a")
    _write(canvas, (left + _PANEL_WIDTH // 2, top + 72), label, 28, anchor="ma")


def _write(
    canvas: Image.Image,
    position: tuple[int, int],
    text: str,
    size: int,
    colour: tuple[int, int, int] = _INK,
    anchor: str = "la",
) -> None:
    font = ImageFont.load_default(size)
    ImageDraw.Draw(canvas).text(position, text, fill=colour, font=font, anchor=anchor)
