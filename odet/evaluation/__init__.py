"""`odet test`: evaluate a trained model on a split, with the analysis that a training run makes."""

import os

from odet.evaluation.request import Evaluation, EvaluationRequest
from odet.inference.commands import config_of
from odet.inference.trained import TrainedModel
from odet.runtime.loading import ConfigSource, run_environment
from odet.runtime.options import Options, with_recipe_options


@run_environment()
def start_test(
    source: ConfigSource,
    weights: str | os.PathLike[str] | None,
    request: EvaluationRequest,
    options: Options,
) -> Evaluation:
    trained = TrainedModel.find(source, weights, trust=options.trust_checkpoint)
    with config_of(trained, options) as cfg:
        from odet.evaluation.run import run_test  # It imports torch.

        return run_test(cfg, trained, request, with_recipe_options(options, source))
