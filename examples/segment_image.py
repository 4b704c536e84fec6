"""Ask SAM about many points of one image. Its image encoder runs once, in `prime`.

    python examples/segment_image.py

The image is drawn here: three discs, each of which is clicked in turn.
The first run downloads, exports and compiles the model, which takes minutes.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import ortkv

DISCS = {  # x, y and radius in pixels, and the colour
    "red": (250, 300, 150, (0.9, 0.1, 0.1)),
    "green": (720, 330, 200, (0.1, 0.7, 0.2)),
    "blue": (480, 770, 110, (0.1, 0.2, 0.9)),
}
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # what SAM was trained with

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--bundle", type=Path, default=Path("sam-vit-base.bundle"))
args = parser.parse_args()

if not args.bundle.exists():
    ortkv.optimize("hf:facebook/sam-vit-base").save(args.bundle)
session = ortkv.Session(args.bundle)

rows, columns = np.indices((1024, 1024))
image, inside = np.full((1024, 1024, 3), 0.9), {}
for name, (x, y, radius, colour) in DISCS.items():
    inside[name] = np.hypot(columns - x, rows - y) < radius
    image[inside[name]] = colour

start = time.perf_counter()
cache = session.prime({"pixel_values": ((image - MEAN) / DEVIATION).transpose(2, 0, 1)[None]})
print(f"Encoded the image in {time.perf_counter() - start:.1f} s.")

for name, (x, y, _, _) in DISCS.items():
    start = time.perf_counter()
    click = {"input_points": np.array([[[[x, y]]]], float), "input_labels": np.array([[[1]]])}
    answer = session.query(cache, click)
    elapsed = time.perf_counter() - start
    # SAM offers three masks at a quarter of the resolution, and rates each.
    mask = answer["pred_masks"][0, 0, answer["iou_scores"].argmax()] > 0
    disc = inside[name][2::4, 2::4]
    overlap = (mask & disc).sum() / (mask | disc).sum()
    print(f"The {name} disc: intersection over union {overlap:.2f}, in {1000 * elapsed:.0f} ms.")
