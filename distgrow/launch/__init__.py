"""Starting workers. The only importer of Ray."""
