"""The proposers that the options ask for, and that the package and its decoder allow."""

import logging

from greenroom.pipeline.backends.seams import PipelineDecoderComponent
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.decode.speculation.draft_model import DraftModel
from greenroom.pipeline.decode.speculation.forced import Forced
from greenroom.pipeline.decode.speculation.lookup import Lookup
from greenroom.pipeline.decode.speculation.mtp import Mtp
from greenroom.pipeline.decode.speculation.proposer import Proposer
from greenroom.pipeline.decode.speculation.speculator import Speculator
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec

logger = logging.getLogger(__name__)


def open_speculator(
    spec: PipelineSpec, options: EngineOptions, decoder: PipelineDecoderComponent
) -> Speculator | None:
    if options.speculate == "off":
        return None
    if not _takes_guesses(spec, decoder):
        if options.speculate != "auto" or spec.draft:
            logger.warning("there is no speculation on ort, or with an embedding outside the step")
        return None
    proposers: list[Proposer] = [Forced()] if options.speculate == "mtp" else [Forced(), Lookup()]
    if spec.mtp and decoder.mtp:
        proposers.append(Mtp(decoder.mtp, spec.mtp.io))
    elif options.speculate == "mtp" and not spec.mtp:
        raise InputError("this model has no head for multi-token prediction")
    if spec.draft:
        proposers.append(_draft_model(spec, spec.draft, options, decoder))
    return Speculator(proposers, decoder.limits.wanted, {*spec.placeholders.values()})


def _takes_guesses(spec: PipelineSpec, decoder: PipelineDecoderComponent) -> bool:
    needs_only_ids = decoder.embeds_tokens or not spec.per_token_inputs(spec.decoder)
    return decoder.engine.backend == "native" and needs_only_ids


def _draft_model(
    spec: PipelineSpec, draft: PipelineSpec, engine: EngineOptions, target: PipelineDecoderComponent
) -> DraftModel:
    """On the target's device, in the memory that the target has left."""
    own: dict[str, object] = {"backend": "native", "device": target.engine.device, "components": {}}
    own |= {"max_context": target.limits.context, "speculate": "off", "stages": 1}
    options = engine.for_component(spec.decoder_name).model_copy(update=own)
    decoder = open_decoder(draft, options).component
    if not _takes_guesses(draft, decoder):
        raise InputError("the draft model's embedding does not run inside its step")
    unknown = {*spec.placeholders.values(), *draft.placeholders.values()}
    return DraftModel(decoder, draft.vocab_size, unknown, share_prefixes=options.cache)
