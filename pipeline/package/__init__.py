"""Finding a model package, and reading it into a `PipelineSpec`."""
