"""Take the config from a project's own script, which only hands it to MMEngine's runner."""

from typing import Any, NoReturn
from unittest.mock import patch

from mmengine.runner import Runner

from odet.backends.mmdet3.configs import values_of
from odet.engine.scripts import Interrupt, cannot_rehearse, run_until_interrupted
from odet.project.script import Script


def config_of_script(script: Script) -> tuple[dict[str, Any], str | None]:
    def stop(runner: Runner, *args: Any, cfg: Any = None, **kwargs: Any) -> NoReturn:
        if cfg is None:
            raise cannot_rehearse(script, "it builds its runner without a config")
        values = values_of(cfg)
        if type(runner) is not Runner:
            values["runner_type"] = type(runner)
        raise Interrupt((values, getattr(cfg, "filename", None)))

    return run_until_interrupted(script, patch.object(Runner, "__init__", stop), "MMEngine")
