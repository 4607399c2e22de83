"""A benchmark from the config's name to its results."""

from odet.bench.request import Request
from odet.config.load import ConfigSource, config_name
from odet.reporting.terminal import say
from odet.runs.entry import diagnosed, run_environment
from odet.runs.files import staged, write_json
from odet.runs.options import Options
from odet.runs.wishes import with_wishes

RESULTS_FILE = "bench.json"


def run_bench(source: ConfigSource, request: Request, options: Options) -> None:
    with run_environment(), diagnosed(source, options) as loaded:
        from odet.bench.measuring import measure  # Needs what loading imports.

        folder = options.run_folder(config_name(source), loaded.cfg.get("work_dir"))
        path = request.out or folder / RESULTS_FILE
        path = path / RESULTS_FILE if path.is_dir() else path
        with staged(path) as file:
            results = measure(loaded, request, with_wishes(options, source, rehearses=True), folder)
            results.show()
            write_json(file, results.to_dict())
        say(f"\nWrote {path}.")
