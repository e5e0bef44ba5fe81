"""The sharded item table, its optimizer and top-k, with kernels behind one interface."""
