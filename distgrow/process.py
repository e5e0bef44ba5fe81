"""Whether distgrow runs this process, as its command and its workers do, or is a guest in someone else's."""

owned = False
