"""The communicator, and all-to-all dispatch and combine."""
