"""Translate the names under which Google sells TPUs, such as v4-32, for the TPU compiler."""

import math
import re
from itertools import combinations_with_replacement

# For each generation: the number of axes in its grid of chips, and how much a chip adds to the
# number in a name. Most names count cores, and a chip has two cores.
_GENERATIONS = {
    "v2": (2, 2),
    "v3": (2, 2),
    "v4": (3, 2),
    "v5e": (2, 1),
    "v5p": (3, 2),
    "v6e": (2, 1),
    "tpu7x": (3, 2),
}


def _shape(chips: float, axes: int) -> tuple[int, ...] | None:
    """Return the grid that is closest to a square or a cube, as Google's default shapes are."""
    if (chips, axes) == (1, 2):
        return 1, 1
    if (chips, axes) == (4, 3):
        return 2, 2, 1
    block = 4 if axes == 3 and chips > 32 else 2  # Large slices are made of 4x4x4 cubes.
    sides = [side for side in range(block, int(chips) + 1, block) if chips % side == 0]
    shapes = combinations_with_replacement(sides, axes)
    return min((shape for shape in shapes if math.prod(shape) == chips), key=sum, default=None)


def topology(name: str) -> str | None:
    """Return "v4:2x2x4" for "v4-32" or for itself, and None if `name` is not a TPU slice."""
    if re.fullmatch(r"\w+:[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", name):
        return name
    found = re.fullmatch(r"(\w+)-([1-9]\d{0,4})", name.replace("v5litepod", "v5e"))
    if not found or found[1] not in _GENERATIONS:
        return None
    axes, per_chip = _GENERATIONS[found[1]]
    shape = _shape(int(found[2]) / per_chip, axes)
    return f"{found[1]}:{'x'.join(map(str, shape))}" if shape else None
