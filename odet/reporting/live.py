"""Say what a rehearsal has found while it is still running."""

from rich.text import Text

from odet.config.origins import Origins
from odet.diagnostics.findings import Finding
from odet.distributed.launchers import rank
from odet.reporting.terminal import SEVERITY_STYLES, console


class LiveFindings:
    """Prints one line for each new error or warning. The summary at the end has them whole."""

    def __init__(self) -> None:
        self.origins = Origins()
        self._shown: set[tuple[str, str, str]] = set()

    def __call__(self, finding: Finding) -> None:
        finding = self.origins.place(finding)
        line = finding.cause, finding.where, finding.message.partition("\n")[0]
        if finding.severity != "note" and line not in self._shown and rank() == 0:
            self._shown.add(line)
            style = SEVERITY_STYLES[finding.severity]
            console.print(Text.assemble(("Found", style), f" at {finding.where}: {line[2]}"))
