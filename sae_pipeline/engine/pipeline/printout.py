"""A plan as people read it."""

from collections.abc import Iterator

from sae_pipeline.engine.pipeline.disk import free_disk
from sae_pipeline.engine.pipeline.plan import LOST_LINK, Plan
from sae_pipeline.engine.pipeline.stage import Estimate
from sae_pipeline.engine.progress import format_bytes, format_duration
from sae_pipeline.engine.tables import table_lines

_MOST_LINES_PER_STAGE = 12


def plan_lines(plan: Plan, estimates: dict[str, Estimate], *, shorten: bool = False) -> Iterator[str]:
    stale = {key: estimates[key] for key, reason in plan.reasons.items() if reason != LOST_LINK}
    rows = []
    for stage in plan.pipeline.stages:
        keys = [key for key in plan.reasons if key.startswith(f"{stage}/")]
        shown = keys[:3] if shorten and len(keys) > _MOST_LINES_PER_STAGE else keys
        for key in shown:
            amounts = _amounts(stale.get(key, Estimate()))
            rows.append((key, f"{plan.reasons[key]} (about {amounts})" if amounts else plan.reasons[key]))
        if len(shown) < len(keys):
            rows.append(("…", f"and {len(keys) - len(shown)} more in {stage}/"))
    yield from table_lines(rows)
    yield from (estimate.note for estimate in stale.values() if estimate.note)
    yield from plan.notices
    for key, failure in plan.failing.items():
        yield f"{key} fails a check, so nothing after it is built: {failure}"
    if plan.errors:
        return
    if not plan.reasons:
        yield "Nothing needs building." if plan.failing else "Everything is up to date."
        return
    size = sum(each.size or 0 for each in stale.values())
    free = free_disk(plan)
    yield f"\n{len(plan.reasons)} to build: about {format_bytes(size)} before reuse, with {format_bytes(free)} free."
    memory = max((each.memory or 0 for each in stale.values()), default=0)
    if memory:
        yield f"Device memory: about {format_bytes(memory)} at the peak."
    requests = sum(each.requests or 0 for each in stale.values())
    if requests:
        yield f"Requests to an endpoint: up to {requests:,}, retries aside."
    seconds = sum(each.seconds or 0 for each in stale.values())
    if seconds:
        yield f"Time: about {format_duration(seconds)}, one step after another."


def _amounts(estimate: Estimate) -> str:
    parts = [
        estimate.tokens and f"{estimate.tokens:,} tokens",
        estimate.rows and not estimate.tokens and f"{estimate.rows:,} rows",
        estimate.size and format_bytes(estimate.size),
        estimate.requests and f"{estimate.requests:,} requests",
        estimate.memory and f"{format_bytes(estimate.memory)} of memory",
        estimate.seconds and format_duration(estimate.seconds),
    ]
    return ", ".join(part for part in parts if isinstance(part, str))
