"""What a plan says about itself."""

from collections.abc import Sequence

from peerlane._planning.plan import Plan
from peerlane._topology.graph import Wire

AT_THE_BOUND = 0.99
_MOST_NAMED = 3


def explained(plan: Plan, *, broadcast: bool, small: bool) -> str:
    rate, bound, count = plan.gb_per_s, plan.bound_gb_per_s, len(plan.routes)
    shape, rival = ("tree", "a chain") if broadcast else ("path", "a plain copy")
    text = f"one {shape} carries" if count == 1 else f"{count} {shape}s carry"
    text += f" {rate_text(rate)}, {rate / bound:.0%} of the bound"
    if plan.baseline_gb_per_s:
        text += f" and {gain_text(plan)} {rival}"
    text += f"; the bottleneck is {wires_text(plan.bottleneck)}"
    if small:
        return f"{text}; at this size a wider plan would take longer to start than it saves"
    if rate < AT_THE_BOUND * bound and broadcast:
        if rate >= AT_THE_BOUND * plan.attainable_gb_per_s:
            most = rate_text(plan.attainable_gb_per_s)
            return f"{text}; the targets share wires, so that no trees can carry over {most}"
        return f"{text}; the search found no better trees"
    return text


def rate_text(gb_per_s: float) -> str:
    return f"{round(gb_per_s, 1) if gb_per_s >= 10 else float(f'{gb_per_s:.3g}'):g} GB/s"


def gain_text(plan: Plan) -> str:
    gain = f"{plan.gb_per_s / plan.baseline_gb_per_s:.2f}".rstrip("0").rstrip(".")
    return "as much as" if gain == "1" else f"{gain} times"


def wires_text(wires: Sequence[Wire]) -> str:
    if len(wires) > 1:
        for end, word in enumerate(("out of", "into")):
            if len({wire[end] for wire in wires}) == 1:
                return f"the {len(wires)} links {word} {wires[0][end]}"
    named = ", ".join(f"{source} -> {target}" for source, target in wires[:_MOST_NAMED])
    more = len(wires) - _MOST_NAMED
    return f"{named} and {more} more" if more > 0 else named
