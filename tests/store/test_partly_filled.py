import io
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from canter.store.archive import load_archive, open_archive, save_archive
from canter.store.errors import ArchiveError
from canter.store.tensors import PartlyFilled


@pytest.mark.parametrize("rows", [0, 2, 5])
def test_only_the_filled_rows_are_written_and_the_rest_come_back_as_zeros(rows):
    array, file = np.arange(1.0, 16.0).reshape(5, 3), io.BytesIO()
    save_archive(file, "test", {"x": PartlyFilled(array, rows)})
    with open_archive(file, "test", padded=True) as archive:
        np.testing.assert_array_equal(archive.read("x"), array * (np.arange(5) < rows)[:, None], strict=True)
    with zipfile.ZipFile(file) as members:
        np.testing.assert_array_equal(safetensors.numpy.load(members.read("tensors.safetensors"))["x"], array[:rows])


def test_other_kinds_of_file_get_no_more_memory_than_they_fill():
    save_archive(file := io.BytesIO(), "test", {"x": PartlyFilled(np.ones(100), 1)})
    with pytest.raises(ArchiveError, match="damaged"):
        load_archive(file, "test")
