"""What odet changes in MMCV 1 and MMDetection 2. docs/compatibility.md lists every patch.

`odet.setup()` calls each module's `install`.
"""
