"""What a plan says about itself."""

from collections import Counter
from collections.abc import Sequence

from peerlane._planning.plan import Plan
from peerlane._topology.graph import Wire

AT_THE_BOUND = 0.99
_MOST_NAMED = 3


def explained(plan: Plan, *, broadcast: bool) -> str:
    rate, bound, count = plan.gb_per_s, plan.bound_gb_per_s, len(plan.routes)
    shape, rival = ("tree", "a chain") if broadcast else ("path", "a plain copy")
    text = f"one {shape} carries" if count == 1 else f"{count} {shape}s carry"
    text += f" {rate_text(rate)}, {rate / bound:.0%} of the bound"
    if plan.baseline_gb_per_s:
        text += f" and {gain_text(plan)} {rival}"
    text += f"; the bottleneck is {wires_text(plan.bottleneck)}"
    return f"{text}; {gap}" if (gap := shortfall(plan)) else text


def shortfall(plan: Plan) -> str:
    """Why the plan stays below its bound, if it does."""
    if plan.gb_per_s >= AT_THE_BOUND * plan.bound_gb_per_s:
        return ""
    if plan.gb_per_s < plan.widest_gb_per_s:
        return "at this size a wider plan would take longer to start than it saves"
    if plan.gb_per_s >= AT_THE_BOUND * plan.attainable_gb_per_s:
        return f"targets share links, so no trees carry over {rate_text(plan.attainable_gb_per_s)}"
    return "the search found no better trees"


def rate_text(gb_per_s: float) -> str:
    return f"{round(gb_per_s, 1) if gb_per_s >= 10 else float(f'{gb_per_s:.3g}'):g} GB/s"


def gain_text(plan: Plan) -> str:
    gain = f"{plan.gb_per_s / plan.baseline_gb_per_s:.2f}".rstrip("0").rstrip(".")
    return "as much as" if gain == "1" else f"{gain} times"


def wires_text(wires: Sequence[Wire]) -> str:
    """Names wires, and together those that leave or enter one node."""
    left, named = list(wires), list[str]()
    while left and len(named) < _MOST_NAMED:
        sides = Counter((end, wire[end]) for wire in left for end in (0, 1))
        (end, node), count = sides.most_common(1)[0]
        if count > 1:
            named.append(f"{count} links {('out of', 'into')[end]} {node}")
        else:
            named.append(f"the link from {left[0][0]} to {left[0][1]}")
        left = [wire for wire in left if wire[end] != node]
    *first, last = named + [f"{len(left)} more"] * bool(left)
    return f"{', '.join(first)} and {last}" if first else last
