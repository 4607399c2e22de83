"""What the readers of all formats may meet."""

from odet.data.problems import Kind

BROKEN_FILE = Kind(
    "broken-annotations",
    "error",
    "Annotation files that cannot be read",
    "Mend each at that place, or export it again.",
)
MISSING_FILE = Kind(
    "missing-annotations",
    "error",
    "Listed names with no annotation file",
    "Restore the files, or take the names off the list.",
)
BAD_RECORD = Kind(
    "bad-record",
    "error",
    "Records that cannot be read",
    "Give each what it lacks, or delete it.",
)
NO_OBJECT = Kind(
    "unsupported-shape",
    "warning",
    "Points and lines, which enclose no object and are left out",
    "Draw an object as a rectangle, polygon or circle.",
)
NAMESAKES = Kind(
    "duplicate-class",
    "note",
    "Names that several categories share, and that are read as one class",
    "Nothing need change, unless they are different classes. Stock MMDetection would shift labels.",
)
ROTATED = Kind(
    "unsupported-shape",
    "warning",
    "Rotated boxes, which are read as they were before they were turned",
    "Export them as polygons, or draw them upright.",
)
