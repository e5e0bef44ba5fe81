"""The rescorer, which the docs call the transition memory: counts of neighbours correct the network's scores.

counting      which items occur near which, in the training events
transitions   each item's strongest neighbours, sharded like the item table
shortlist     the items that are rescored for a user, and the evidence on each
gate          the small network that turns the evidence into a factor
rescored      the network and the rescorer as one distribution, with exact top-k
fitting       fitting the gate to validation events
storage       the rescorer's files in a run folder
"""
