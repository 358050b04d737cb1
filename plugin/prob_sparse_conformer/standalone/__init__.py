"""The steps of recognition that need only numpy.

The package runs them, and `export` copies them beside the graphs for its `transcribe.py`.
"""
