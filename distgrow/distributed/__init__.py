"""The communicator, all-to-all dispatch and combine, and sampling across workers."""
