"""The packages of a service's models. One that cannot be opened does not keep the others back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from greenroom.cluster.sharing import share_gpus
from greenroom.opening import open_package
from greenroom.pipeline.errors import GreenroomError, ModelError, one_line
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.serve.config import ModelConfig


@dataclass(frozen=True)
class Lineup:
    """Each by its served name."""

    specs: dict[str, PipelineSpec] = field(default_factory=dict)
    failures: dict[str, GreenroomError] = field(default_factory=dict)

    @staticmethod
    def of(models: Sequence[ModelConfig]) -> "Lineup":
        lineup = Lineup()
        for model in models:
            try:
                lineup.specs[model.served_name] = open_package(model.model, model.engine)
            except GreenroomError as error:
                lineup.failures[model.served_name] = error
            except OSError as error:  # such as a folder that is another user's
                problem = f"cannot read {model.model}: {one_line(error)}"
                lineup.failures[model.served_name] = ModelError(problem)
        if not lineup.specs:
            raise none_loads(lineup.failures)
        return lineup

    def placed(self, models: Sequence[ModelConfig], gpus: int) -> dict[str, EngineOptions]:
        """The options of those that have a package, once they have divided so many GPUs."""
        asked = {model.served_name: model.engine for model in models}
        return share_gpus({name: (spec, asked[name]) for name, spec in self.specs.items()}, gpus)


def none_loads(failures: Mapping[str, GreenroomError]) -> GreenroomError:
    if len(failures) == 1:
        return next(iter(failures.values()))
    causes = "; ".join(f"{name}: {error}" for name, error in failures.items())
    return ModelError(f"no model loads. {causes}")
