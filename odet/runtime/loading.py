"""Load an experiment from a config or a recipe, and turn its crashes into findings."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from odet.checks.crashes import diagnose
from odet.config.files import find_config_file, has_prefix, resolve, zoo_files
from odet.config.generations import generation_of_file, generation_of_values
from odet.config.load import (
    Loaded,
    apply_overrides,
    import_custom_modules,
    keeping_text,
    make_config,
    misspelt_overrides,
    move_data_root,
    read_config,
    with_references_filled,
)
from odet.config.origins import Origins
from odet.config.preview import preview
from odet.config.registrations import import_registering_modules
from odet.config.sections import Section, plain
from odet.data.splits import remembering_folders
from odet.diagnostics.findings import OdetError, RankFailedError, UsageError
from odet.distributed.launchers import adopt_launcher
from odet.flags import environment_restored, flags_on, on_odps
from odet.framework import Config, framework, setup
from odet.project.generation import Generation, choose_generation, imported_generation
from odet.project.layout import enter_project, put_project_on_path, require_own_copies_in_use
from odet.project.notes import take_notes
from odet.project.sources import script_for_mmdetection_3
from odet.recipes.recipe import Recipe, is_recipe
from odet.recipes.settings import TrainingConfig
from odet.reporting.terminal import post_mortem
from odet.runtime.options import Options
from odet.storage.odps import link_bucket
from odet.storage.result_file import RESULT_FILE, read_result

ConfigSource: TypeAlias = "str | os.PathLike[str] | Config | TrainingConfig | Mapping[str, Any]"


def source_file(source: ConfigSource) -> str | None:
    """The file that a config comes from, as the user named it."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return None if isinstance(source, Mapping | TrainingConfig) else source.filename


def config_name(source: ConfigSource) -> str:
    """The name that a config gives its run folder."""
    name = source.model if isinstance(source, TrainingConfig) else source_file(source)
    return Path((name or "config").replace("\\", "/").rpartition("::")[2]).stem


def find_and_set_up(
    source: ConfigSource, overrides: Mapping[str, Any] | None = None
) -> Path | None:
    """Report a missing file or base, or a syntax error. Only then import the frameworks.

    Returns the Python config's file, which for a recipe is its model's.
    """
    path = choose_stack(source, overrides)
    if path is not None:
        preview(path)
    setup()
    require_own_copies_in_use()
    return path


def choose_stack(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Path | None:
    """Choose the project and the generation of MMDetection. Returns the Python config's file."""
    path, name, wanted = file_and_generation(source, overrides)
    enter_project_of(path or source_file(source))
    if wanted is None and not imported_generation() and script_for_mmdetection_3():
        wanted = 3
    choose_generation(wanted, name)
    return path


def file_and_generation(
    source: ConfigSource, overrides: Mapping[str, Any] | None = None
) -> tuple[Path | None, str, Generation | None]:
    """The Python config's file, its name as the user gave it, and the generation if it says."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    path = find_config_file(name) if isinstance(source, str | os.PathLike) else None
    if is_recipe(source):
        path = (recipe := Recipe.of(source, overrides or {})).model_file()
        name = str(recipe.settings.model)
    if path is None:
        return None, "the config", generation_of_values(Section.of(source).values)
    if len(in_zoos := zoo_files(name)) > 1:  # Here, only `mmdet3::` means the later one.
        return in_zoos[0], name, 2
    return path, name, generation_of_file(path)


def enter_project_of(name: str | os.PathLike[str] | None) -> None:
    """Choose whose code runs, by a config or a run folder. Call it before importing a framework."""
    if not name or has_prefix(os.fspath(name)) or not os.path.exists(path := resolve(name)):  # noqa: PTH110 - `exists` may raise
        enter_project(None)
        return
    folder = path if path.is_dir() else path.parent
    result = read_result(folder)
    names = result.get("project_folders") or filter(None, [result.get("working_dir")])
    recorded = list(map(Path, names))
    enter_project(folder / RESULT_FILE if path.is_dir() else path, recorded)


def load(
    source: ConfigSource, overrides: Mapping[str, Any] | None = None, *, with_modules: bool = True
) -> Loaded:
    """Make a new config from a file, a recipe or another config, which is left unchanged.

    Without the modules in its `custom_imports`, it can be read but not built.
    """
    overrides = overrides or {}
    path = find_and_set_up(source, overrides)
    recipe = Recipe.of(source, overrides) if is_recipe(source) else None
    put_project_on_path()  # Before the file is read, since a config may import the user's modules.
    file = source_file(source)
    overrides = recipe.gathered.config_overrides if recipe else overrides
    original: Any
    original, origins = read_config(path, str(file), overrides) if path else (source, Origins())
    values = plain(Section.of(original).values)
    values = keeping_text(values, original.text) if path else values
    text = (recipe.text() if recipe else "") + (original.text if file or recipe else "")
    findings = misspelt_overrides(values, overrides)
    try:
        of_recipe = recipe.settings.overrides or {} if recipe else {}
        values = with_references_filled(values, {**of_recipe, **overrides})
        if path:  # In a config that was loaded before, this has been done.
            move_data_root(values)
        if recipe:
            from odet.recipes.compiler import compile_recipe, key_in_dataset  # Slow to import.

            if with_modules:  # A recipe may name the user's own optimizer or loss.
                import_custom_modules(values.get("custom_imports"))
            origins = replace(origins, recipe=compile_recipe(Section(values), recipe))
            overrides = {
                key_in_dataset(Section(values), key): one for key, one in overrides.items()
            }
            findings = recipe.gathered.findings + misspelt_overrides(values, overrides)
        apply_overrides(values, overrides)
        framework().complete_config(Section(values))
        if with_modules:
            import_custom_modules(values.get("custom_imports"))
            import_registering_modules(Section(values))
    except UsageError:
        raise
    except OdetError as error:
        is_placed = recipe and error.finding.where.startswith((recipe.name, "override "))
        is_placed = is_placed or re.fullmatch(r".+\.py:\d+", error.finding.where) is not None
        finding = error.finding if is_placed else origins.place(error.finding.within(file))
        raise OdetError.of(finding) from error.__cause__
    return Loaded(make_config(keeping_text(values), file, text), findings + take_notes(), origins)


@contextmanager
def run_environment() -> Iterator[None]:
    """Link the bucket under ODPS, and put flags and environment back afterwards."""
    flags_on()  # A bad value is refused before any slow import.
    with environment_restored(), remembering_folders():
        adopt_launcher()
        if on_odps():
            link_bucket()
        yield


@contextmanager
def diagnosed(source: ConfigSource, options: Options) -> Iterator[Loaded]:
    """Load the config. Any error from then on is raised as an `OdetError` that explains it."""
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
