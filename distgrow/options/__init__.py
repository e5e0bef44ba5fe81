"""Each option, declared once. A declaration gives both the command's flag and the Python keyword.

    flags       what a declaration says
    reading     the options for reading logs and logged lists
    commands    the options of each command
    keywords    from declarations to a function's keywords; `cli.parser` makes the flags

To add an option, add a field to a group in `reading` or `commands`, and use it in `api`. Nothing here imports
a heavy library, so that `--help` starts at once.
"""
