"""A spreadsheet saves an empty row as its separators, and that is no row."""

import numpy as np

from distgrow.data.vectors import read_vectors
from distgrow.rerank.reading import read_lists


def test_rows_of_separators_among_item_vectors_are_passed_over(tmp_path):
    (tmp_path / "vectors.csv").write_text("item_id,a,b\n,,\nx,3,4\n,,\ny,0,2\n,,\n")
    items, vectors = read_vectors(tmp_path / "vectors.csv")
    assert items.to_pylist() == ["x", "y"]
    np.testing.assert_allclose(vectors, [[0.6, 0.8], [0, 1]], atol=1e-3)


def test_rows_of_separators_among_lists_are_passed_over(tmp_path):
    header = "list_id,position,item,clicked,time\n"
    rows = ["1,1,x,0,2024-01-31\n", "1,,y,,2024-01-31\n"]
    (tmp_path / "clean.csv").write_text(header + "".join(rows))
    (tmp_path / "saved.csv").write_text(header + ",,,,\n".join(rows) + ",,,,\n")
    clean = read_lists(tmp_path / "clean.csv", True)
    assert len(clean) == 2 and read_lists(tmp_path / "saved.csv", True).equals(clean)


def test_a_vector_with_no_id_is_passed_over(tmp_path):
    (tmp_path / "vectors.csv").write_text("item,a,b\n7,1,0\n,1,1\n8,0,1\n")
    assert read_vectors(tmp_path / "vectors.csv").vectors.tolist() == [[1, 0], [0, 1]]
