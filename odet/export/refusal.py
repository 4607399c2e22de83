"""The one way of saying why a model has no ONNX form."""

from odet.findings import OdetError


def not_exportable(reason: str, where: str = "model") -> OdetError:
    remedy = "Export the weights alone, with the format `weights`."
    message = f"It cannot be exported to ONNX: {reason}."
    return OdetError(message, code="not-exportable", where=where, remedy=remedy)
