"""What must be equal for two replicas to give the same tokens."""

from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.fingerprint import short_hash, weights_fingerprint
from greenroom.pipeline.package.spec import PipelineSpec


def fingerprint(spec: PipelineSpec, options: EngineOptions) -> str:
    precisions = [options.for_component(name).precision for name in spec.components]
    if options.kv_precision != "auto":
        precisions.append(options.kv_precision)
    adapters = ((adapter.name, adapter.digest) for adapter in spec.adapters)
    return short_hash(weights_fingerprint(spec), precisions, *adapters)
