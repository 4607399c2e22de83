"""Run a project's own training script: to its end, or only until it has built what is wanted.

A rehearsal starts the script anew for each runner that it needs, as a restarted job would. A copy
of the first runner would not do, because closures and hooks would still refer to the original.
"""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest.mock import patch

from mmcv import Config
from mmcv.runner import BaseRunner, init_dist
from mmcv.utils import build_from_cfg
from torch import distributed, nn
from yapf.yapflib.yapf_api import FormatCode

from odet.backends.mmdet2.patches.datasets import build_subset
from odet.config.sections import Section, plain, same
from odet.diagnostics.user_code import is_user_file
from odet.engine.scripts import Interrupt, cannot_rehearse, run_script, run_until_interrupted
from odet.project.script import Script

_before_building: list[Callable[[], None]] = []
"""Has an entry while a rehearsal runs the script."""

_formatted: dict[tuple[str, str], Any] = {}


@dataclass(frozen=True)
class StartedRun:
    """What the script passed to `runner.run`, and that runner."""

    runner: Any
    loaders: list[Any]
    workflow: list[tuple[str, int]]


def config_of_script(script: Script) -> tuple[dict[str, Any], str | None]:
    """The script's config when it first builds something, and that config's file."""

    def stop(cfg: Any) -> NoReturn:
        file = cfg.filename if isinstance(cfg, Config) else None
        raise Interrupt((plain(Section.of(cfg).values), file))

    if isinstance(result := _run_until_interrupted(script, stop), StartedRun):
        raise cannot_rehearse(script, "none of its variables holds a config with `data`")
    return result


def start_run(script: Script, written: Mapping[str, Any], wanted: Mapping[str, Any]) -> StartedRun:
    """Let the script build its run, with its config changed from `written` to `wanted`."""
    return _run_until_interrupted(
        script, lambda cfg: _change(Section.of(cfg).values, written, wanted, is_top=True)
    )


def _change(
    live: MutableMapping[str, Any],
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    *,
    is_top: bool = False,
) -> None:
    """In place, because the script is about to build from a part of `live`."""
    for name in {**before, **after}:
        if name not in after and not is_top:
            live.pop(name, None)
        elif all(isinstance(one.get(name), Mapping) for one in (live, before, after)):
            _change(live[name], before[name], after[name])
        elif not same(before.get(name), value := after.get(name)):
            # A script reads `cfg.load_from` and the like without asking whether they are there.
            live[name] = type(live)({name: plain(value)})[name]  # type: ignore[call-arg]


def _run_until_interrupted(script: Script, on_config: Callable[[Any], None]) -> Any:
    has_seen_config = False

    def before_building() -> None:
        nonlocal has_seen_config
        if not has_seen_config and (cfg := _config_on_stack()) is not None:
            has_seen_config = True
            on_config(cfg)

    return run_until_interrupted(script, _intercepted(before_building), "MMCV")


def _config_on_stack() -> Any:
    """The outermost is the run's. A teacher's is loaded later, or has another name than `cfg`."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    start = next(n for n, frame in enumerate(frames) if frame.f_code is run_script.__code__)
    for frame in reversed(frames[:start]):
        file = frame.f_code.co_filename
        if is_user_file(file) or frame.f_globals.get("__name__") == "__main__":
            configs = {name: one for name, one in frame.f_locals.items() if _is_config(one)}
            if configs:
                return configs.get("cfg", configs.get("config", next(iter(configs.values()))))
    return None


def _is_config(value: object) -> bool:
    is_settings = isinstance(value, Config | MutableMapping)
    return is_settings and bool(Section.of(value).sections("data.train"))


@contextmanager
def _intercepted(before_building: Callable[[], None]) -> Iterator[None]:
    """Watch MMCV's builder, stop at `runner.run`, and keep the script to this one process."""
    stock_init = BaseRunner.__init__

    def init_runner(runner: Any, *args: Any, **kwargs: Any) -> None:
        def run(data_loaders: Sequence[Any], workflow: Any, *_: Any, **more: Any) -> NoReturn:
            del runner.run
            raise Interrupt(StartedRun(runner, list(data_loaders), list(map(tuple, workflow))))

        stock_init(runner, *args, **kwargs)
        runner.run = run

    with ExitStack() as undo:
        _before_building.append(before_building)
        undo.callback(_before_building.pop)
        undo.enter_context(patch.object(BaseRunner, "__init__", init_runner))
        undo.enter_context(patch.object(distributed, "init_process_group", _do_nothing))
        for wrapper in (nn.DataParallel, nn.parallel.DistributedDataParallel):
            undo.enter_context(patch.object(wrapper, "__init__", _hold_module))
        for name, theirs, ours in (
            ("build_from_cfg", (build_from_cfg, build_subset), _build),
            ("init_dist", (init_dist,), _init_dist),
            ("FormatCode", (FormatCode,), _format_code),
        ):
            for module in _modules_with(name, theirs):
                undo.enter_context(patch.object(module, name, ours))
        yield


def _modules_with(name: str, values: tuple[Any, ...]) -> list[Any]:
    """Those that have imported one of these functions. odet's own keep the original."""
    others = (one for key, one in list(sys.modules.items()) if not key.startswith("odet"))
    held = ((one, getattr(one, "__dict__", {}).get(name)) for one in others)
    return [module for module, found in held if any(found is value for value in values)]


# The script's modules keep the next three, so they must also work when no rehearsal is running.


def _build(cfg: Any, registry: Any, default_args: Any = None) -> Any:
    for listener in _before_building:
        listener()
    return (build_subset if isinstance(cfg, dict) else build_from_cfg)(cfg, registry, default_args)


def _init_dist(*args: Any, **kwargs: Any) -> None:
    if not _before_building:
        init_dist(*args, **kwargs)


def _format_code(code: str, **settings: Any) -> Any:
    """yapf takes seconds to lay out a config, which each start of the script does again."""
    if (key := (code, repr(settings))) not in _formatted:
        _formatted[key] = FormatCode(code, **settings)
    return _formatted[key]


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _hold_module(wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """odet's wrapper takes its place before the first step."""
    nn.Module.__init__(wrapper)
    wrapper.module = module
    vars(wrapper)["device_ids"] = []
