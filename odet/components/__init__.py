"""The classes that a compiled recipe names, as `odet.NAME`. `setup()` registers them.

Their names and arguments are part of the saved configs of users' runs, and so are permanent.
"""

from odet.components import curves, folder_dataset

__all__ = ["curves", "folder_dataset"]
