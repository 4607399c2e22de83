"""Express a detector as an ONNX graph, and its test pipeline as plain values.

A backend describes its pipelines as a `Preprocessing`, and gives the `Graph` a `Decoder`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from odet.diagnostics.findings import OdetError
from odet.diagnostics.tracebacks import describe

INPUTS = ("image", "resized_size", "original_size")


def not_exportable(reason: str, where: str = "model") -> OdetError:
    message = f"The model cannot be exported to ONNX: {reason}."
    remedy = "Export only its weights, with the format `weights`."
    return OdetError(message, code="not-exportable", where=where, remedy=remedy)


@contextmanager
def failures_as_not_exportable(reason: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The exporter's own error names only the step that failed.
        first_line = describe(error.__cause__ or error).partition("\n")[0][:300]
        raise not_exportable(f"{reason} ({first_line})") from error
