"""From a config's name to the config that MMDetection's own script would train."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from odet.compat import setup
from odet.compat.config_files import check_syntax, locate
from odet.compat.packages import install_remedy
from odet.config.origins import Origins
from odet.config.overrides import apply_overrides, misspelt_overrides
from odet.config.recipes.recipe import Recipe, is_recipe
from odet.config.recipes.settings import TrainingConfig
from odet.config.sections import Section, flatten, plain
from odet.findings import Finding, OdetError, UsageError, did_you_mean

if TYPE_CHECKING:
    from mmcv import Config

ConfigSource: TypeAlias = "str | os.PathLike[str] | Config | TrainingConfig | Mapping[str, Any]"


@dataclass(frozen=True)
class Loaded:
    cfg: "Config"
    findings: list[Finding]
    origins: Origins = field(default_factory=Origins)


def source_file(source: ConfigSource) -> str | None:
    """The file that a config comes from, as the user named it."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return None if isinstance(source, Mapping | TrainingConfig) else source.filename


def config_name(source: ConfigSource) -> str:
    """The name that a config gives its run folder."""
    name = source.model if isinstance(source, TrainingConfig) else source_file(source)
    return Path((name or "config").replace("\\", "/").rpartition("::")[2]).stem


def find_config_file(name: str | os.PathLike[str]) -> Path:
    try:
        path = locate(name)
    except OdetError as error:
        raise UsageError.of(error.finding) from None
    if path.suffix != ".py" and not is_recipe(path):
        remedy = "Give an MMCV config in Python, or a recipe in YAML."
        raise UsageError("This is not a .py or .yaml file.", where=str(path), remedy=remedy)
    return path


def preflight(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Path | None:
    """Report what needs no torch to see, then import the frameworks. Returns the .py file."""
    path = find_config_file(source) if isinstance(source, str | os.PathLike) else None
    if is_recipe(source):
        path = Recipe.of(source, overrides or {}).model_file()
    if path is not None:
        check_syntax(path)
    setup()
    return path


def load(
    source: ConfigSource, overrides: Mapping[str, Any] | None = None, *, with_modules: bool = True
) -> Loaded:
    """A new config from a file, a recipe or another config, which stays as it is.

    Without the modules in its `custom_imports`, it can be read but not built.
    """
    overrides = overrides or {}
    path = preflight(source, overrides)
    recipe = Recipe.of(source, overrides) if is_recipe(source) else None
    # Before the file is read, since a config may import the user's modules itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    file = source_file(source)
    overrides = recipe.gathered.config_overrides if recipe else overrides
    original: Any
    original, origins = _read(path, str(file), overrides) if path else (source, Origins())
    values = plain(Section.of(original).values)
    text = (recipe.text() if recipe else "") + (original.text if file or recipe else "")
    findings = misspelt_overrides(values, overrides)
    try:
        of_recipe = recipe.settings.overrides or {} if recipe else {}
        values = _with_references_filled(values, {**of_recipe, **overrides})
        if path:  # A loaded config has moved already.
            _move_data_root(values)
        if recipe:
            from odet.config.recipes.compiler import compile_recipe  # Needs MMCV.

            if with_modules:  # A recipe may name the user's own optimizer or loss.
                _import_custom_modules(values.get("custom_imports"))
            origins = replace(origins, recipe=compile_recipe(Section(values), recipe))
            findings = recipe.gathered.findings + misspelt_overrides(values, overrides)
        apply_overrides(values, overrides)
        if with_modules:
            _import_custom_modules(values.get("custom_imports"))
    except UsageError:
        raise
    except OdetError as error:
        is_placed = recipe and error.finding.where.startswith((recipe.name, "override "))
        finding = error.finding if is_placed else origins.place(error.finding.within(file))
        raise OdetError.of(finding) from error.__cause__
    return Loaded(_config(values, file, text), findings, origins)


def _read(path: Path, name: str, overrides: Mapping[str, Any]) -> tuple["Config", Origins]:
    from mmcv import Config

    from odet.compat.configs import recording

    with recording() as readings:
        cfg = Config.fromfile(str(path), import_custom_modules=False)
    return cfg, Origins.of(readings[-1], name, overrides)


def copy_config(cfg: "Config") -> "Config":
    return _config(plain(Section.of(cfg).values), cfg.filename, cfg.text)


def _config(values: dict[str, Any], file: str | None = None, text: str = "") -> "Config":
    from mmcv import Config

    # Given no text, MMCV would open `file`, which may be a name like mmdet::x.py.
    return Config(values, cfg_text=text or "\n", filename=file)


def _with_references_filled(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each `${key}`. An override of that key reaches all that refer to it."""
    from mmdet.utils import replace_cfg_vals

    texts = {key: str(value) for key, value in flatten(values) if "${" in str(value)}
    referred = [key for key in overrides if any(f"${{{key}}}" in text for text in texts.values())]
    apply_overrides(values, {key: overrides[key] for key in referred})
    try:
        return plain(Section.of(replace_cfg_vals(_config(values))).values)
    except (KeyError, TypeError, AssertionError) as error:
        name = error.args[0] if isinstance(error, KeyError) else ""
        key = next((key for key, text in texts.items() if f"{name}}}" in text), next(iter(texts)))
        raise OdetError(
            f"The reference in {texts[key]!r} cannot be filled in.",
            code="bad-config",
            where=key,
            remedy="${key} must name a setting; inside a longer text, a number or a string.",
        ) from None


def _move_data_root(values: dict[str, Any]) -> None:
    """Apply MMDET_DATASETS. The stock function skips lists, such as VOC's two years."""
    old, new = values.get("data_root"), os.environ.get("MMDET_DATASETS")
    if not (old and new):
        return
    if old.endswith("/") and not new.endswith("/"):
        new += "/"

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(moved, value))
        if isinstance(value, str) and value.startswith(old):
            return new + value.removeprefix(old)
        return value

    values.update({key: moved(values[key]) for key in ("data", "data_root") if key in values})


def _import_custom_modules(settings: Mapping[str, Any] | None) -> None:
    if not settings:
        return
    importlib.invalidate_caches()
    names = settings.get("imports") or []
    for name in [names] if isinstance(names, str) else names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            if settings.get("allow_failed_imports"):
                continue
            known = install_remedy(error.name or "")
            near = {module.name for module in pkgutil.iter_modules(["."])} - {name}
            otherwise = f"Install it, or run from the folder that holds it, not {Path.cwd()}."
            raise OdetError(
                f"Importing {name!r} failed: {error}.",
                code="missing-module",
                where="custom_imports",
                remedy=known[1] if known else did_you_mean(name, near, otherwise),
            ) from error
