import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from prob_sparse_conformer.common.memory import allocate_words, release_file_pages


def get_mapped_mib():
    return int(Path("/proc/self/status").read_text().split("RssFile:")[1].split()[0]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says where a page is")
def test_only_pages_that_the_file_still_holds_are_released(tmp_path):
    values = torch.randn(4 * 2**20)
    values.numpy().tofile(tmp_path / "weights")
    mapped, edited = (torch.from_file(str(tmp_path / "weights"), size=len(values)) for _ in "ab")
    edited.numpy()[len(values) // 2] = 7  # this leaves no trace in the tensor's version
    copy = values.clone()
    assert torch.equal(mapped, values) and edited.sum().isfinite()
    for tensor in (edited, copy):
        release_file_pages(tensor)
    before = get_mapped_mib()
    release_file_pages(mapped)
    assert get_mapped_mib() < before - 12
    assert torch.equal(mapped, values) and torch.equal(copy, values)
    assert edited[len(values) // 2] == 7


@pytest.mark.skipif(sys.platform != "linux", reason="it needs huge pages")
def test_packed_words_never_overlap_and_outlive_their_neighbours():
    counts = [3, 2**23, 2**23, 5, 2**24 + 1, 7]
    tensors = [allocate_words(count) for count in counts]
    for number, words in enumerate(tensors):
        words[0] = words[-1] = number
    assert [len(words) for words in tensors] == counts
    spans = sorted((words.data_ptr(), words.data_ptr() + words.nbytes) for words in tensors)
    assert all(before[1] <= after[0] for before, after in pairwise(spans))
    del tensors[::2], words
    assert [words[[0, -1]].tolist() for words in tensors] == [[1, 1], [3, 3], [5, 5]]
