"""From a log to batches.

A log passes through these modules in order:

    sources, reader, formats    files and tables become chunks of rows
    columns, ids, times         which columns hold the user, the item and the time, and what their values are
    encoding                    ids become dense codes, and events are sorted by user and time
    filters, vectors            some events go, and items gain their vectors
    prepared                    the result, as it is stored
    split                       which events train, and which are held out
    histories, batches          what the model reads

`preparing` runs the steps up to `prepared`, and `updating` does so for a run that continues another.
"""
