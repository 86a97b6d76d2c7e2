"""The named sizes of DiT, and the rules that widths and routes must keep. Imports no torch."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gencore import UserError

SIZES = {
    "S": (12, 384, 6),
    "B": (12, 768, 12),
    "L": (24, 1024, 16),
    "XL": (28, 1152, 16),
    "H": (32, 1280, 16),
}
"""Depth, width and heads."""


class Route(NamedTuple):
    """A share of the tokens skips the blocks from the first index to the last, both included."""

    selection_ratio: float
    start_layer_idx: int
    end_layer_idx: int


def backbone_sizes(name: object) -> dict[str, int]:
    found = re.fullmatch(r"(?:DIT-)?(S|B|L|XL|H)/([248])", str(name).strip().upper())
    if found is None:
        raise UserError(
            f"There is no backbone {name!r}. Write it like DiT-B/2, with a size of "
            f"{', '.join(SIZES)} and a patch of 2, 4 or 8."
        )
    depth, width, heads = SIZES[found[1]]
    return {"depth": depth, "hidden_size": width, "num_heads": heads, "patch_size": int(found[2])}


def check_width(width: int, heads: int, prefix: str = "") -> None:
    if heads < 1 or width % heads or width % 4:
        raise UserError(
            f"`{prefix}hidden_size` is {width}, but must be a multiple of 4 and of "
            f"`{prefix}num_heads`, which is {heads}."
        )


def rows_and_columns(size: int | Sequence[int], patch_size: int = 1) -> tuple[int, int]:
    """The patches that cover a square's side, or a height and width. The last may overhang."""
    height, width = size if isinstance(size, Sequence) else (size, size)
    return -(-height // patch_size), -(-width // patch_size)


def as_route(route: Mapping[str, Any] | Sequence[Any]) -> Route:
    try:
        return Route(**route) if isinstance(route, Mapping) else Route(*route)
    except TypeError:
        raise UserError(f"A route needs {', '.join(Route._fields)}, not {route!r}.") from None


def check_routes(routes: Iterable[Route], depth: int) -> None:
    first_free = 0
    for ratio, start, end in routes:
        if not 0 <= ratio < 1:
            raise UserError(
                f"A route's selection_ratio must be 0 or more and below 1, not {ratio}."
            )
        if not first_free <= start <= end < depth:
            raise UserError(
                f"The route from block {start} to {end} does not fit. Routes must ascend without "
                f"overlap, within the model's blocks 0 to {depth - 1}."
            )
        first_free = end + 1


def default_route(depth: int) -> Route:
    """TREAD's advice, block 2 to depth − 4; in a shallow model, all but the outer blocks."""
    if depth >= 10:
        return Route(0.5, 2, depth - 4)
    if depth < 3:
        raise UserError(f"{depth} blocks are too few for a route. Use 3 or more, or --mode plain.")
    return Route(0.5, 1, depth - 2)
