"""Start a project's own script on odet's stack, and otherwise leave it alone."""

from pathlib import Path

from odet.config.generations import generation_of_file
from odet.framework import setup
from odet.project.generation import Generation, choose_generation
from odet.project.layout import enter_project, put_project_on_path, require_own_copies_in_use
from odet.project.script import Script
from odet.project.sources import uses_mmengines_runner
from odet.project.stack import running_stack, stack_text
from odet.reporting.terminal import say
from odet.runtime.options import Options


def set_up_for(script: Script) -> None:
    enter_project(script.path)
    choose_generation(generation_of_script(script), str(script.path))
    setup()
    require_own_copies_in_use()
    put_project_on_path()


def generation_of_script(script: Script) -> Generation | None:
    """By what it imports, or else by the first config among its arguments."""
    if uses_mmengines_runner(script.path):
        return 3
    files = (Path(one) for one in script.arguments if one.endswith(".py"))
    return next(map(generation_of_file, filter(Path.is_file, files)), None)


def start_script(script: Script, options: Options) -> None:
    """The script's errors and its exit status stay its own."""
    set_up_for(script)
    from odet.engine.scripts import run_script
    from odet.storage.loading import loading_policy

    say(stack_text(running_stack()), "dim")
    with loading_policy(trust=options.trust_checkpoint):
        run_script(script)
