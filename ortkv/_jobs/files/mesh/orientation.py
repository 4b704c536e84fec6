"""Decides which side of each face of a surface is outside, however the file winds its faces.

Faces that share edges form a patch, and are turned to agree with most of its area. A patch that is
nearly closed is a body, and faces away from the volume that it encloses. The others have no inside
of their own, so they follow the file's habit: that of its bodies, or else of all of them together.
"""

import numpy as np

from ortkv._jobs.files.mesh.polygons import Lists, dot, length, ratio, sums

_SAME_POINT = 1e-6  # Of the mesh's size. A soup repeats each point, perhaps rounded differently.
_NEARLY_CLOSED = 0.25  # The area that would close a patch, over its own.
_FLAT = 0.75  # The length of the mean normal: 0 for a sphere, 0.5 for half of one, 1 for a plane.


def outward_signs(
    points: np.ndarray, faces: Lists, vectors: np.ndarray, centres: np.ndarray
) -> np.ndarray:
    """1 for each face whose area vector points out, and -1 for the others."""
    owners = np.repeat(np.arange(len(vectors)), faces.lengths)
    following = np.arange(1, len(owners) + 1)
    following[faces.offsets[1:] - 1] = faces.offsets[:-1]
    edges = np.stack([faces.entries, faces.entries[following]])
    pairs, rim = _pair(edges)
    if len(rim):
        edges[:, rim] = _welded(points, edges[:, rim])
        seams, still_open = _pair(edges[:, rim])
        pairs, rim = np.hstack([pairs, rim[seams]]), rim[still_open]
    opposed = edges[0, pairs[0]] == edges[0, pairs[1]]  # Neighbours that agree run it both ways.
    patches, signs = _join(len(vectors), owners[pairs], opposed)
    count, areas = patches.max(initial=0) + 1, length(vectors)
    signs *= np.where(sums(patches, signs * areas, count) < 0, -1, 1)[patches]
    vectors = vectors * signs[:, None]

    ends, rim_patches = points[edges[:, rim]], patches[owners[rim]]
    patch_areas = sums(patches, areas, count)
    apexes = np.where(  # A cone from there would close the patch.
        np.bincount(rim_patches, minlength=count)[:, None] > 0,
        _middles(ends, rim_patches, count),
        ratio(sums(patches, areas[:, None] * centres, count), patch_areas[:, None]),
    )
    gaps = sums(rim_patches, length(np.cross(*(ends - apexes[rim_patches]))) / 2, count)
    volumes = sums(patches, dot(vectors, centres - apexes[patches]), count)
    is_body, turns = gaps < _NEARLY_CLOSED * patch_areas, np.where(volumes < 0, -1, 1)
    if patch_areas[is_body].sum() > patch_areas[~is_body].sum():
        habit = (turns * patch_areas)[is_body].sum()
    else:
        habit = _enclosed(vectors, centres - _middles(ends, np.zeros_like(rim), 1))
    return signs * np.where(is_body, turns, -1 if habit < 0 else 1)[patches]


def _pair(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[2, pairs]` of edges that join the same two points, as no third does; and the others."""
    real = np.flatnonzero(edges[0] != edges[1])
    keys = (np.minimum(*edges) * (edges.max(initial=0) + 1) + np.maximum(*edges))[real]
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))
    uses, order = np.diff(starts), real[order]
    first = starts[:-1][uses == 2]
    return np.stack([order[first], order[first + 1]]), order[np.repeat(uses != 2, uses)]


def _welded(points: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """`ids`, with one number for all the points at one place."""
    import pyvista
    from vtkmodules.vtkCommonDataModel import vtkStaticPointLocator

    used, where = np.unique(ids.ravel(), return_inverse=True)
    locator, merged = vtkStaticPointLocator(), np.empty(len(used), pyvista.ID_TYPE)
    locator.SetDataSet(pyvista.PointSet(points[used]))
    locator.BuildLocator()
    locator.MergePoints(_SAME_POINT * np.ptp(points, axis=0).max(), merged)
    return used[merged[where]].reshape(ids.shape)


def _join(count: int, pairs: np.ndarray, opposed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each face's patch, and -1 where it is wound against that patch's first face.

    A union-find on whole arrays. A link is twice the parent, plus 1 if the two are opposed.
    """
    links, (one, other) = 2 * np.arange(count), pairs
    while len(one):
        ours, theirs = links[one], links[other]
        apart = np.flatnonzero((ours ^ theirs) > 1)
        one, other, opposed, ours, theirs = (a[apart] for a in (one, other, opposed, ours, theirs))
        high, low = np.maximum(ours, theirs), np.minimum(ours, theirs)
        np.minimum.at(links, high >> 1, low ^ (high & 1) ^ opposed)
        while not np.array_equal(shorter := links[links >> 1] ^ (links & 1), links):
            links = shorter
    numbers = np.cumsum(links >> 1 == np.arange(count)) - 1
    return numbers[links >> 1], 1 - 2 * (links & 1)


def _middles(ends: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """The centroid of each group of the edges `[2, edges, 3]`."""
    lengths = length(ends[1] - ends[0])[:, None]
    return ratio(sums(groups, lengths * ends.mean(0), count), sums(groups, lengths, count))


def _enclosed(vectors: np.ndarray, offsets: np.ndarray) -> float:
    """Negative if the faces curve round a volume, and point into it."""
    areas, volume = length(vectors), dot(vectors, offsets).sum()
    is_flat = length(vectors.sum(0)) > _FLAT * areas.sum()
    return 0 if is_flat or abs(volume) < 1e-6 * (areas * length(offsets)).sum() else volume
