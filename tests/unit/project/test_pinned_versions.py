import runpy
from importlib import metadata
from pathlib import Path

import pytest

from odet.checks.crashes import diagnose


@pytest.mark.parametrize(
    ("pin", "is_told"),
    [
        ("packaging==0.3.2", True),
        (f"packaging=={metadata.version('packaging')}", False),
        ("scipy==0.3.2", False),
        ("numpy==0.3.2", False),
    ],
)
def test_a_crash_names_the_version_that_the_project_asks_for(pin, is_told):
    Path("README.MD").write_text(f"\ufeff# Paper\r\npip install {pin}\r\n", encoding="utf-8")
    Path("paper.py").write_text("import numpy, packaging\npackaging.old_name")
    with pytest.raises(AttributeError) as caught:
        runpy.run_path(str(Path("paper.py").absolute()))
    remedy = diagnose(caught.value).remedy
    assert ("README.MD:2 asks for 0.3.2" in remedy, "pip" in remedy) == (is_told, is_told)
