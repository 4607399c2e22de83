"""Generated pictures and labels, for rehearsing where the real data is not.

Each `write_` function fills a folder, and returns the settings that point a data set at it.
"""
