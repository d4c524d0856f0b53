"""How large a plan's chunks are, and the rate that the one thread that launches them can keep up.

Small chunks fill the routes quickly, but each hop of each chunk costs that thread the same time.
"""

import math
from collections.abc import Container
from dataclasses import replace

from peerlane._arguments import KIB, MIB
from peerlane._planning.plan import Plan, Route

LAUNCH_SECONDS = 8e-6
"""The assumed cost of one hop of one chunk: a wait for an event, a copy and another event."""
SMALLEST_CHUNK, LARGEST_CHUNK = 16 * KIB, 128 * MIB
_AMPLE_CHUNK = 32 * MIB  # only launching is a reason for larger ones
_FILLS = 48  # a transfer should last this many times as long as its pipelines take to fill
RELAY_SLOTS = (8 * MIB, 4), (4 * MIB, 4), (4 * MIB, 2), (4 * MIB, 2)
"""The size and the number of a relay's slots, by its depth in the route: 64 MiB in all.

Short routes carry the most, so they get the largest chunks.
"""
MOST_RELAYS = len(RELAY_SLOTS)  # in one route


def slot_sizes(plan: Plan, targets: Container[str]) -> list[int]:
    """Returns the size of a slot at each stop of the plan that is not one of the targets."""
    return [
        size
        for route in plan.routes
        for (_, stop, _), (size, _) in zip(route.edges, RELAY_SLOTS, strict=False)
        if stop not in targets
    ]


def in_best_chunks(plan: Plan, targets: Container[str], launch_seconds: float) -> Plan:
    """Returns the plan in the chunks with which it ends soonest."""
    nbytes, largest = plan.nbytes, min(slot_sizes(plan, targets), default=LARGEST_CHUNK)
    fills_quickly = nbytes / (_FILLS * len(plan.routes) * max(map(depth_of, plan.routes)))
    size = power_of_two(min(max(fills_quickly, SMALLEST_CHUNK), _AMPLE_CHUNK, largest))
    sizes = [size << doublings for doublings in range((largest // size).bit_length())]
    plans = [in_chunks_of(each, plan, launch_seconds) for each in sizes]
    return min(plans, key=lambda each: each.seconds)


def in_chunks_of(size: int, plan: Plan, launch_seconds: float) -> Plan:
    """Returns the plan with the rate and the latency that it has in chunks of `size` bytes."""
    hop_rate = sum(route.gb_per_s * len(route.edges) for route in plan.routes) * 1e9
    busy = hop_rate / size * launch_seconds  # the share of its time that the thread would need
    fill = size * sum(depth_of(route) - 1 for route in plan.routes) / (plan.gb_per_s * 1e9)
    plan = replace(plan, chunk_size=size, latency=max(plan.latency, fill))
    if busy <= 1:
        return plan
    return replace(
        plan,
        routes=tuple(replace(route, gb_per_s=route.gb_per_s / busy) for route in plan.routes),
        gb_per_s=plan.gb_per_s / busy,
        reason=f"{plan.reason}; launching its chunks holds it to {plan.gb_per_s / busy:.3g} GB/s",
    )


def depth_of(route: Route) -> int:
    """Returns the number of hops to the route's farthest target."""
    depths: dict[str, int] = {}
    for source, target, _ in route.edges:
        depths[target] = depths.get(source, 0) + 1
    return max(depths.values())


def power_of_two(nbytes: float) -> int:
    """Rounds down."""
    return 1 << int(math.log2(nbytes))
