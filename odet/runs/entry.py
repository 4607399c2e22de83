"""The way into a real run, where every crash is turned into a finding."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from odet.checks.crashes import diagnose
from odet.cluster.launchers import adopt_launcher
from odet.cluster.odps import odps_init
from odet.config.load import ConfigSource, Loaded, config_name, load
from odet.data.remembering import remembering_folders
from odet.findings import OdetError, RankFailedError, UsageError
from odet.flags import environment_restored, flags_on, on_odps
from odet.reporting.debugger import post_mortem
from odet.runs.options import Options
from odet.runs.wishes import with_wishes


def start_training(source: ConfigSource, options: Options) -> Path:
    with run_environment(), diagnosed(source, options) as loaded:
        from odet.runs.training import run_training  # Needs what loading imports.

        return run_training(loaded, config_name(source), with_wishes(options, source))


@contextmanager
def run_environment() -> Iterator[None]:
    """Link the bucket under ODPS, and put flags and environment back afterwards."""
    flags_on()  # A bad value is refused before any slow import.
    with environment_restored(), remembering_folders():
        adopt_launcher()
        if on_odps():
            odps_init()
        yield


@contextmanager
def diagnosed(source: ConfigSource, options: Options) -> Iterator[Loaded]:
    """Load the config. Any error from then on leaves as an `OdetError`, with it as the cause."""
    loaded = None
    try:
        yield (loaded := load(source, options.overrides))
    except (UsageError, RankFailedError):
        raise
    except Exception as error:
        if options.pdb:
            post_mortem(error)
        finding = diagnose(error, loaded and loaded.cfg)
        raise OdetError.of(loaded.origins.place(finding) if loaded else finding) from error
