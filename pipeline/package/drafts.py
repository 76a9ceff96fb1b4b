"""Pairing a model with what guesses its tokens: a smaller model, or a head of its own."""

from dataclasses import replace

from greenroom.kernels.rounding import ceil_div
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.text.vocabulary import compile_tokenizer

_SAMPLED_TOKENS = 512
_LEAST_SHARED = 0.9  # relatives differ in their special tokens


def with_draft(spec: PipelineSpec, draft: PipelineSpec) -> PipelineSpec:
    """Another vocabulary would give no wrong answer, but only ever cost time."""
    if draft.held_inputs:
        raise InputError("a draft model must go on from text alone, and this one cannot")
    if draft.adapters:
        raise InputError("a draft model cannot be an adapter: give its base, or merge the two")
    if spec.tokenizer and draft.tokenizer:
        ours, theirs = map(compile_tokenizer, (spec.tokenizer, draft.tokenizer))
        sample = range(0, spec.vocab_size, ceil_div(spec.vocab_size, _SAMPLED_TOKENS))
        shared = sum(ours.id_to_token(n) == theirs.id_to_token(n) for n in sample) / len(sample)
    else:
        shared = spec.vocab_size == draft.vocab_size
    if shared < _LEAST_SHARED:
        raise InputError("the draft model has another vocabulary than the model that it is for")
    return replace(spec, draft=draft)


def with_mtp(spec: PipelineSpec, mtp: PipelineSpec) -> PipelineSpec:
    taken = mtp.decoder.inputs[str(mtp.io.hidden_input)]
    for each in (spec, mtp):
        given = each.decoder.outputs.get(each.io.hidden or "")
        if not given or not taken.accepts(given):
            raise ModelError(f"{each.decoder.path.name} has no `hidden_output` of {taken}")
    if mtp.vocab_size != spec.vocab_size or mtp.held_inputs:
        raise ModelError("it has other logits than the decoder, or an input that nothing feeds")
    return replace(spec, mtp=mtp, files=sorted({*spec.files, *mtp.files}))
