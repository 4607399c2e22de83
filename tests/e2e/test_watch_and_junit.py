"""`--watch` rehearses again at each save, and `--junit` tells a CI service of the verdicts."""

import os
import signal
import time
from pathlib import Path
from xml.etree import ElementTree

import forked
import pytest
from helpers import variant

HOOK = """
from mmcv.runner import HOOKS, Hook

@HOOKS.register_module()
class Edited(Hook):
    def after_train_epoch(self, runner):
        assert {}
"""


def test_each_save_of_the_config_or_the_code_is_rehearsed():
    Path("edited.py").write_text(HOOK.format(0))
    text = "custom_imports = dict(imports=['edited'])\ncustom_hooks = [dict(type='Edited')]\n"
    arguments = "--debug", "--watch", "--junit", "junit.xml", "-o", "runner.max_epochs=2"
    with forked.started("train", variant(text + "model = dict("), *arguments) as command:

        def verdict(number):
            while (output := command.output()).count("Waiting for a file") < number:
                assert command.process.is_alive(), output
                time.sleep(0.05)
            return output.split("Verdict: ")[number][:4], output.rpartition("Rehearsing")[2]

        assert "Syntax error" in verdict(1)[1]
        variant(text)
        assert verdict(2)[0] == "fail"
        assert "edited.py:7" in Path("junit.xml").read_text()
        Path("edited.py").write_text(HOOK.format(1))
        assert verdict(3)[0] != "fail"
        assert "Saved: edited.py\n" in command.output()
        os.kill(command.process.pid, signal.SIGINT)
        outcome = command.wait()
    assert (outcome.status, outcome.output.count("Verdict: ")) == (130, 3)
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--watch"], "Add --debug"),
        (["--junit", "a.xml"], "Add --debug"),
        (["--debug", "--junit", "learner.py"], "is not the name of an .xml file"),
        (["--debug", "--watch", "--pdb"], "It cannot go with --pdb"),
        (["learner.py", "--debug", "--watch"], "It cannot go with a second config"),
    ],
)
def test_flags_that_cannot_go_together_are_refused(cli, arguments, words):
    outcome = cli("train", "tiny.py", *arguments)
    assert (outcome.status, words in outcome.output) == (2, True), outcome.output


def test_each_config_is_a_test_case_and_its_text_stays_text():
    broken = variant("raise ValueError('<b> & \\x1b[31m \\u732b')", name="a&b.py")
    outcome = forked.run("train", "tiny.py", broken, "--debug", "--junit", "ci/odet.xml")
    (suite,) = ElementTree.parse("ci/odet.xml").getroot()
    sound, failed = suite.iter("testcase")
    assert (outcome.status, suite.get("tests"), suite.get("failures")) == (1, "2", "1")
    assert (sound.get("name"), sound.find("failure")) == ("tiny.py", None)
    assert (failed.get("name"), failed.find("failure").get("type")) == ("a&b.py", "bad-config")
    assert "<b> & \ufffd[31m \u732b" in failed.find("failure").text


def test_a_missing_base_is_reported_without_importing_torch(python):
    script = (
        "import sys; from odet.cli import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    )
    output = python("-c", script, "train", variant("", base="tinny.py"), "--debug").output
    assert "Did you mean 'tiny.py'" in output
    assert output.endswith("False\n")
