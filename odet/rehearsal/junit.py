"""Write the verdicts of rehearsals as JUnit XML, which CI services show as test results."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from odet.diagnostics.findings import Finding
from odet.rehearsal.report import Outcome
from odet.reporting.terminal import finding_text
from odet.storage.files import write_text
from odet.storage.mount import folder_for_writing

FORMAT_VERSION = 1
_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def write_junit(file: Path, outcomes: Sequence[Outcome]) -> None:
    """Each config is a test case. It fails with the findings that failed its rehearsal."""
    totals = {
        "name": "odet",
        "tests": str(len(outcomes)),
        "failures": str(sum(one.verdict == "fail" for one in outcomes)),
        "errors": "0",
        "time": f"{sum(one.seconds for one in outcomes):.2f}",
    }
    suite = SubElement(root := Element("testsuites", totals), "testsuite", totals)
    version = {"name": "version", "value": str(FORMAT_VERSION)}
    SubElement(SubElement(suite, "properties"), "property", version)
    suite.extend([_test_case(outcome) for outcome in outcomes])
    indent(root)
    text = _NOT_IN_XML.sub("\ufffd", tostring(root, encoding="unicode"))
    with folder_for_writing(file.parent) as folder:
        write_text(folder / file.name, f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n')


def _test_case(outcome: Outcome) -> Element:
    name, time = outcome.config, f"{outcome.seconds:.2f}"
    case = Element("testcase", classname="odet.rehearsal", name=name, file=name, time=time)
    errors, warnings = (
        [one for one in outcome.findings if one.severity == level] for level in ("error", "warning")
    )
    if outcome.verdict == "fail":
        grave = errors or warnings  # Under --strict, warnings fail it.
        gist = f"{grave[0].where}: {grave[0].message}".partition("\n")[0]
        SubElement(case, "failure", type=grave[0].code, message=gist).text = _listed(grave)
    if outcome.findings:
        SubElement(case, "system-out").text = _listed(outcome.findings)
    return case


def _listed(findings: Iterable[Finding]) -> str:
    return "\n\n".join(finding_text(finding).plain for finding in findings)
