"""Which class of actor runs a component."""

from greenroom.actors.component import ComponentActor
from greenroom.actors.decoder import DecoderActor
from greenroom.pipeline.package.spec import PipelineSpec


def actor_class(spec: PipelineSpec, name: str) -> type[ComponentActor | DecoderActor]:
    return DecoderActor if name == spec.decoder_name else ComponentActor
