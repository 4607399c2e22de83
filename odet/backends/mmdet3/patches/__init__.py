"""What odet changes in MMEngine, MMCV 2 and MMDetection 3. docs/compatibility.md lists each patch.

`odet.setup()` calls each module's `install`.
"""
