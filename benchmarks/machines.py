"""Reports of `nvidia-smi topo -m` for well-known machines, made from their wiring."""

from collections.abc import Callable

# The hybrid cube mesh is two rings through all eight GPUs: one of double links, one of single.
_DOUBLE_RING, _SINGLE_RING = (0, 3, 2, 1, 5, 6, 7, 4), (0, 1, 3, 7, 5, 4, 6, 2)


def dgx1() -> str:
    """Eight V100s with six NVLinks each. The pairs that have none are on different sockets."""
    cells = {}
    for ring, kind in ((_DOUBLE_RING, "NV2"), (_SINGLE_RING, "NV1")):
        for i, j in zip(ring, ring[1:] + ring[:1], strict=True):
            cells[i, j] = cells[j, i] = kind
    return _matrix(8, lambda i, j: cells.get((i, j), "SYS"))


def switched(count: int) -> str:
    """GPUs with 18 NVLinks each, all to switches. Four or fewer would read as a mesh."""
    return _matrix(count, lambda i, j: "NV18")


def _matrix(count: int, cell: Callable[[int, int], str]) -> str:
    """The first half of the GPUs is on one socket, and the second half on another."""
    gpus = range(count)
    rows = [["", *(f"GPU{j}" for j in gpus), "CPU Affinity", "NUMA Affinity"]]
    for i in gpus:
        socket = 2 * i // count
        cells = (" X " if i == j else cell(i, j) for j in gpus)
        rows.append([f"GPU{i}", *cells, f"{20 * socket}-{20 * socket + 19}", str(socket)])
    return "".join("\t".join(row) + "\n" for row in rows)
