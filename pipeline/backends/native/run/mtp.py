"""Loading a decoder with its head for multi-token prediction, on one target and in one budget."""

from dataclasses import replace

from greenroom.kernels.executor import Target
from greenroom.kernels.plan import FULL, Gather, Plan, pages_for
from greenroom.pipeline.backends.native.compile.decoder import DecoderPlan
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.seams import Limits

_KV_SHARE = 32  # of a budget, the head's pages get one part in so many


def load_with_head(
    lowered: DecoderPlan, head: DecoderPlan | None, target: Target, limits: Limits, *, capture: bool
) -> NativeDecoder:
    """Any head comes first, since the decoder's pages take all the memory that is left."""
    if not head:
        return NativeDecoder(lowered, target, limits, capture=capture)
    mtp = NativeDecoder(head, target, _limits_of(head, target, limits), capture=capture)
    if limits.memory:
        ours, theirs = _weight_sizes(head.plan), _weight_sizes(lowered.plan)
        shared = sum(size for name, size in ours.items() if name and name in theirs)
        limits = replace(limits, memory=max(1, limits.memory - mtp.budget_taken + shared))
    decoder = NativeDecoder(lowered, target, limits, capture=capture)
    decoder.mtp = mtp
    return decoder


def bytes_beside(head: DecoderPlan, decoder: DecoderPlan) -> int:
    """What the head's weights add to a last stage, which has the logits' but no embedding."""
    last = _weight_sizes(replace(decoder.plan, embed=(), body=()))
    return sum(size for name, size in _weight_sizes(head.plan).items() if name not in last)


def _limits_of(head: DecoderPlan, target: Target, limits: Limits) -> Limits:
    if limits.pages or not limits.memory:
        return limits
    fitting = limits.memory // _KV_SHARE // target.block_bytes(head.plan, FULL)
    return replace(limits, pages=max(1, min(fitting, limits.batch * pages_for(limits.context))))


def _weight_sizes(plan: Plan) -> dict[str | None, int]:
    tables = (op.table for op in plan.ops if isinstance(op, Gather))
    matrices = (weight for op in plan.products for weight in op.weights)
    return {weight.name: weight.nbytes for weight in (*tables, *matrices)}
