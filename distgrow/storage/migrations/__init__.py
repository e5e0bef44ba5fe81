"""What earlier releases stored, in the shape of today's format. No other code knows of formats 1 to 3.

Files are converted as they are read, and never rewritten, so a read-only run opens too.
"""
