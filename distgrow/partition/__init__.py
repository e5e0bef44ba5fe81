"""The catalog as a tree of clusters: its layout, FAISS k-means, balance and growth."""
