"""`odet check`: run the data checks on a folder or a config, and write the result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from odet.checks import run_checks
from odet.checks.context import Context
from odet.checks.data.configured import read_configured
from odet.checks.data.report import DataReport, DecodingBudget, read_data_folder
from odet.checks.requirements import absent_data, require_class_lists, require_sections
from odet.checks.silencing import require_codes, silenced_text, split_silenced
from odet.config.files import names_a_model
from odet.config.keys import keys
from odet.config.load import Loaded
from odet.config.sections import Section
from odet.config.splits import locations, missing_paths, sources, used_splits
from odet.data.images import users_cache
from odet.data.names import Role
from odet.data.problems import DataFinding
from odet.diagnostics.findings import Finding, OdetError, UsageError
from odet.reporting.check_page import CheckResult, check_page, show_check
from odet.reporting.terminal import progress_counter
from odet.runtime.loading import config_name, diagnosed, run_environment
from odet.runtime.options import Options
from odet.storage.files import write_json, write_text
from odet.storage.mount import folder_for_writing, remove_if_there

CHECK_FOLDER = "check"
JSON_FILE, PAGE_FILE = "check.json", "check.html"


def check_data(
    source: str,
    images: Path | None,
    overrides: Mapping[str, Any],
    out: Path | None,
    *,
    strict: bool,
) -> CheckResult:
    """`source` is a config or a recipe, or else a folder or a file of annotations."""
    path = Path(source).expanduser()
    is_config = path.suffix.lower() == ".py" or "::" in source or names_a_model(path)
    if is_config and not path.is_dir():
        if images:
            message = "A config says where its images are, by img_prefix or image_dir."
            raise UsageError(message, where="--images", remedy="Leave that out.")
        return check_config_data(source, overrides, out, strict=strict)
    if overrides:
        message = "They change a config, not a folder."
        raise UsageError(message, where="-o and --cfg-options", remedy="Leave that out.")
    return check_data_folder(path, images, out, strict=strict)


def check_data_folder(
    source: Path, images: Path | None, out: Path | None, *, strict: bool
) -> CheckResult:
    name = source.resolve().name if source.is_dir() else source.stem
    out = out or Options().run_folder(name) / CHECK_FOLDER
    remove_if_there(out, JSON_FILE, PAGE_FILE)  # An interrupted check must leave no old verdict.
    try:
        data = read_data_folder(source, images, every_image())
    except UsageError:
        raise
    except OdetError as error:  # check.json should say why nothing could be read.
        data = DataReport(str(source), problems=[DataFinding.of(error.finding)])
    result = CheckResult(data, run_data_checks(data), strict)
    _deliver(result, out)
    return result


def check_config_data(
    config: str, overrides: Mapping[str, Any], out: Path | None, *, strict: bool
) -> CheckResult:
    options = Options(overrides=overrides)
    with run_environment(), diagnosed(config, options) as loaded:
        folder = options.run_folder(config_name(config), loaded.cfg.get("work_dir"))
        remove_if_there(out := out or folder / CHECK_FOLDER, JSON_FILE, PAGE_FILE)
        data, absent = _read_what_is_here(loaded, config)
        context = Context(loaded.cfg, loaded.origins, folder, findings=loaded.findings + absent)
        kept, silenced = split_silenced(context.config, run_data_checks(data, context))
        if silenced:
            data.untested.append(silenced_text(silenced))
        result = CheckResult(data, list(map(loaded.origins.place, kept)), strict)
        _deliver(result, out)
        return result


def every_image() -> DecodingBudget:
    return DecodingBudget([users_cache()], progress_counter)


def run_data_checks(data: DataReport, context: Context | None = None) -> list[Finding]:
    """Returns all of the context's findings. Without a context, the checks see an empty config."""
    context = context or Context(cfg={})
    context.data, context.not_tested = data, data.untested.append
    run_checks("data", context)
    return context.findings


def _read_what_is_here(loaded: Loaded, name: str) -> tuple[DataReport, list[Finding]]:
    """Also returns a finding if a split that training needs is not on this machine."""
    root = Section.of(loaded.cfg)
    require_sections(root, keys().data[0])
    require_codes(root)
    needed = [split for split in used_splits(loaded.cfg) if sources(root, split)]
    splits: list[Role] = [*needed, "test"] if _has_own_test_split(root) else needed
    here = [split for split in splits if not missing_paths(root, split)]
    require_class_lists(root, here)
    data = read_configured(root, name, here, every_image())
    if "test" in splits and "test" not in here:
        data.untested.append(f"{keys().dataset('test')}: not on this machine")
    return data, absent_data(root, needed)


def _has_own_test_split(root: Section) -> bool:
    test, val = ([locations(source) for source in sources(root, name)] for name in ("test", "val"))
    return bool(test) and test != val


def _deliver(result: CheckResult, out: Path) -> None:
    with folder_for_writing(out) as folder:
        write_json(folder / JSON_FILE, result.to_dict())
        write_text(folder / PAGE_FILE, check_page(result))
    show_check(result, str(out / PAGE_FILE))
