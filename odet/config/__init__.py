"""Load, override, walk and save configs."""
