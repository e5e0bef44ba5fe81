"""The catalog as a tree of clusters.

`build` makes it: `cooccurrence` and `item_features` give items vectors, `kmeans` clusters those, `balance`
orders the top clusters, and `initial_vectors` gives the table's rows their start. `tree` holds the result,
and `growth` adds new items to it.
"""
